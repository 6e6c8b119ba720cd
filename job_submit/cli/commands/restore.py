from pathlib import Path

import click

from feature_store.errors import SlurmfitError
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.config.settings import Settings
from job_submit.reports.output import say, warn
from job_submit.state.directory import StateDir


@click.command()
@pass_invocation
def command(invocation: Invocation) -> None:
    """Give every queued and running job its request back. Needs only Slurm."""
    from job_submit.guardian.actions import restore_all
    from job_submit.state.problem_log import log_to_stderr

    log_to_stderr()
    try:
        state = invocation.config.state
    except SlurmfitError as error:
        # A bad configuration may be the very reason that the guardian is down.
        warn(f"restoring without the configuration: {error}")
        state = StateDir(Path(Settings().state_dir))
    restored, refusals = restore_all(state, "restore was run")
    say(f"restored {restored:,} jobs. A running job's memory cannot grow; the epilog reruns it if its cap kills it.")
    if refusals:
        raise SlurmfitError(
            f"Slurm refused {len(refusals):,}. Run it again as an Operator. The first was {refusals[0]}"
        )
