import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import print_json, say


@click.command()
@click.argument("job_id", metavar="JOBID")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@pass_invocation
def command(invocation: Invocation, job_id: str, as_json: bool) -> None:
    """Say why a job was or was not changed, and what became of it. A token from the log works too."""
    if invocation.is_admin:
        from job_submit.reports.explanation import explain_job

        invocation.catch_up()
        answer = explain_job(invocation.store, invocation.cluster_name, job_id, owner=None)
    else:
        from job_submit.advice.client import ask

        answer = ask(invocation.config.settings.advice, "explain", {"job_id": job_id})
    if as_json:
        return print_json(answer["result"])
    for line in answer["lines"]:
        say(line)
