"""The switch behind `pause` and `resume`."""

import time

from feature_store.db.clusters import write_state
from feature_store.errors import SlurmfitError
from job_submit.cli.invocation import Invocation
from job_submit.reports.output import warn
from job_submit.state.directory import publish
from job_submit.state.status import Pause


def set_paused(invocation: Invocation, paused: bool) -> None:
    """The file acts on this controller's next submission. Other controllers learn of it through the store."""
    pause = Pause(paused, time.time())
    invocation.config.state.create()
    publish(invocation.config.state.pause, pause)
    try:
        cluster = invocation.cluster
        with invocation.store.transaction() as connection:
            write_state(connection, cluster, paused=paused, paused_at=pause.at)
    except SlurmfitError as error:
        warn(f"done on this controller only; repeat it on any other, because {error}")
