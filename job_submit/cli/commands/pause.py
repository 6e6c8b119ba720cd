import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import say


@click.command()
@pass_invocation
def command(invocation: Invocation) -> None:
    """Change no job from the next submission on."""
    from job_submit.cli.pausing import set_paused

    set_paused(invocation, True)
    say("paused. Jobs that are already capped stay so; `slurmfit restore` undoes those.")
