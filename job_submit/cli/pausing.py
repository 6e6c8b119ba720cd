"""The switches behind `pause` and `resume`."""

import fcntl
import os
import time
from collections.abc import Callable
from functools import partial

from feature_store.db.clusters import lock_state
from feature_store.errors import SlurmfitError
from feature_store.slurm.limits import SiteLimits
from job_submit.cli.invocation import Invocation
from job_submit.config.lint import known_names
from job_submit.reports.output import warn
from job_submit.server.stored_pauses import store_pause, stored_pause
from job_submit.state.directory import StateDir, publish, read_published
from job_submit.state.pauses import Pause, Selection, known_pauses


def set_paused(
    invocation: Invocation, selections: list[Selection], paused: bool, until: float | None = None, note: str = ""
) -> tuple[Pause, Pause]:
    """Returns the pauses before and after.

    The file acts on this controller's next submission. Other controllers learn of it through the store.
    """
    state, now = invocation.config.state, time.time()
    state.create()
    before = known_pauses(state)
    switched = partial(Pause.switched, selections=selections, paused=paused, now=now, until=until, note=note)
    after = _update_file(state, switched)
    try:
        cluster = invocation.cluster
        with invocation.store.transaction() as connection:
            stored = stored_pause(lock_state(connection, cluster))
            before = before.merged(stored)
            after = _update_file(state, lambda known: switched(known.merged(stored)))
            store_pause(connection, cluster, after)
    except SlurmfitError as error:
        warn(f"done on this controller only; repeat it on any other, because {error}")
    return before, after


def _update_file(state: StateDir, change: Callable[[Pause], Pause]) -> Pause:
    # The directory is the lock, since a lock file could belong to another admin.
    directory = os.open(state.root, os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        changed = change(known_pauses(state))
        publish(state.pause, changed)
        return changed
    finally:
        os.close(directory)


def warn_of_unknown_names(state: StateDir, selections: list[Selection]) -> None:
    for field, known in known_names(read_published(state.limits, SiteLimits)).items():
        for name in sorted({getattr(each, field, "") for each in selections} - {"", *known}) if known else ():
            warn(f"warning: Slurm has no {field} named {name}. Check the spelling.")
