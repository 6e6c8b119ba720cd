from functools import partial

import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.cli.setup.options import change_options
from job_submit.reports.output import say


@click.command()
@change_options
@click.option("--purge", is_flag=True, help="Also delete the history, the decisions and the user slurmfit.")
@pass_invocation
def command(invocation: Invocation, /, purge: bool, **options: bool) -> None:
    """Take slurmfit out of Slurm. It gives jobs their requests back, and waits for those that still need it."""
    from job_submit.cli.setup.changes import carry_out
    from job_submit.cli.setup.host import PACKAGED_DATABASE, Host
    from job_submit.cli.setup.removing import release_jobs, remove_traces, restore_slurm

    config = invocation.config
    stages = (release_jobs, restore_slurm, partial(remove_traces, purge=purge))
    carry_out(*(partial(stage, config) for stage in stages), **options)
    if options["dry_run"]:
        return
    for path in Host(config).directory.glob("slurmfit[.-]*"):
        if path.suffix != ".bak":
            say(f"{path} stays, because a script of yours calls it. Take that call out, and run this again.")
    if purge and config.settings.database not in (None, PACKAGED_DATABASE):
        say("The database is not the package's own, so it was not dropped.")
    say("If other hosts have their own copies of Slurm's files, copy those there, reconfigure and run this again.")
    say("Then remove the packages." + ("" if purge else " The data stays; --purge would delete it."))
