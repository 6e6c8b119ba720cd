import click

from feature_store.errors import SlurmfitError
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import print_json, say


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
@pass_invocation
def command(invocation: Invocation, as_json: bool) -> None:
    """Check everything between sbatch and the store. Run it on the controller, as the daemons' user."""
    from job_submit.cli.checks.all_checks import findings
    from job_submit.cli.checks.findings import PROBLEM

    problems = 0
    for finding in findings(invocation):
        problems += finding.status == PROBLEM
        if as_json:
            print_json(finding._asdict())
            continue
        say(f"{finding.status:8} {finding.check}: {finding.found}")
        if finding.fix:
            say(f"{'':8} fix: {finding.fix}")
    if problems:
        raise SlurmfitError(f"problems found: {problems}. Each has its fix above.")
