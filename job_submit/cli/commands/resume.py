import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import say


@click.command()
@pass_invocation
def command(invocation: Invocation) -> None:
    """End a pause."""
    from job_submit.cli.pausing import set_paused

    set_paused(invocation, False)
    say(f"resumed, in {invocation.config.settings.mode} mode")
