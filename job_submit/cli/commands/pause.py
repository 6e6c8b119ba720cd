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
    """Change no job, or none of these, from now on. Jobs named with -j also get their requests back."""
    from job_submit.cli.pausing import set_paused, warn_of_unknown_names
    from job_submit.cli.restoring import restore

    # An array's waiting tasks are sized together, so they are paused together.
    paused = list(dict.fromkeys(replace(each, job_id=whole_job_id(each.job_id)) for each in selections))
    set_paused(invocation, paused, True)
    warn_of_unknown_names(invocation.config.state, paused)
    for selection in paused:
        say(f"paused: {selection}")
    if selections[0].job_id:
        restore(invocation, selections, "it was paused")
    else:
        say("Jobs that are already capped stay so; `slurmfit restore`, with the same options, undoes those.")
