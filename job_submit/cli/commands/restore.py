import click

from job_submit.cli.filters import selection_options
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.state.pauses import Selection


@click.command()
@selection_options
@click.option("--wait", is_flag=True, help="Then wait until none of them runs with less memory than it asked for.")
@pass_invocation
def command(invocation: Invocation, selections: list[Selection], wait: bool) -> None:
    """Give every queued and running job, or only these, its request back. Needs only Slurm."""
    from job_submit.cli.restoring import restore

    restore(invocation, selections, "restore was run", wait)
