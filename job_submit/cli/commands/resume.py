import click
from msgspec.structs import replace

from job_submit.cli.filters import selection_options
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import say
from job_submit.state.pauses import Selection, whole_job_id


@click.command()
@selection_options
@pass_invocation
def command(invocation: Invocation, selections: list[Selection]) -> None:
    """End every pause, or those that name these jobs, users, accounts or partitions."""
    from job_submit.cli.pausing import set_paused

    resumed = [replace(each, job_id=whole_job_id(each.job_id)) for each in selections]
    before, after = set_paused(invocation, resumed, False)
    remaining = [each.selection for each in after.in_force]
    ended = [each.selection for each in before.in_force if each.selection not in remaining]
    for selection in ended:
        say(f"resumed, in {invocation.config.settings.mode} mode: {selection}")
    if not ended:
        say("there was no such pause")
    for selection in remaining:
        say(f"still paused: {selection}")
