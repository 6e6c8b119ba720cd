import os
import pwd

import click

from feature_store.errors import SlurmfitError
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import print_json, say


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[SBATCH OPTIONS] [SCRIPT]")
@click.option("--user", help="For an admin: predict for this user.")
@click.option("--srun", is_flag=True, help="The words are srun's, so they end in a command and not a script.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@pass_invocation
def command(invocation: Invocation, words: tuple[str, ...], user: str | None, srun: bool, as_json: bool) -> None:
    """Say what a job is likely to use, and which #SBATCH lines to give it. Submits nothing."""
    from job_submit.advice.sbatch import request_of

    fields = request_of(words, srun)
    if invocation.is_admin:
        from job_submit.advice.prediction import predict_job

        user = user or pwd.getpwuid(os.getuid()).pw_name
        answer = predict_job(invocation.store, invocation.config, invocation.cluster_name, user, fields)
    elif user:
        raise SlurmfitError("--user is for admins, who can read `state_dir`. Leave it out for advice on your own jobs.")
    else:
        from job_submit.advice.client import ask

        answer = ask(invocation.config.settings.advice, "predict", fields)
    if as_json:
        return print_json(answer["result"])
    for line in answer["lines"]:
        say(line)
