import click
from msgspec.structs import replace

from job_submit.cli.filters import Moment, selection_options
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import say
from job_submit.state.pauses import Selection, whole_job_id


@click.command()
@selection_options
@click.option("--until", type=Moment(future=True), help="End by itself then, such as friday, now+3days or 2026-03-01.")
@click.option("--note", default="", metavar="TEXT", help="Why, for doctor to show.")
@pass_invocation
def command(invocation: Invocation, selections: list[Selection], until: float | None, note: str) -> None:
    """Change no job, or none of these, from now on. Jobs named with -j also get their requests back."""
    from job_submit.cli.pausing import set_paused, warn_of_unknown_names
    from job_submit.cli.restoring import restore

    # An array's waiting tasks are sized together, so they are paused together.
    paused = list(dict.fromkeys(replace(each, job_id=whole_job_id(each.job_id)) for each in selections))
    _, pauses = set_paused(invocation, paused, True, until, note)
    warn_of_unknown_names(invocation.config.state, paused)
    for switch in pauses.in_force:
        if switch.selection in paused:
            say(f"paused: {switch}")
    if selections[0].job_id:
        restore(invocation, selections, "it was paused")
    else:
        say("Jobs that are already capped stay so; `slurmfit restore`, with the same options, undoes those.")
