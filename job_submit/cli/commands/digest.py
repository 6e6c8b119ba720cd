import time

import click

from feature_store.errors import SlurmfitError
from job_submit.cli.filters import users_option
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import say, warn


@click.command()
@users_option
@click.option("--dry-run", is_flag=True, help="Print the mails, and neither send nor record them.")
@pass_invocation
def command(invocation: Invocation, user: list[str], dry_run: bool) -> None:
    """Mail each user whose jobs left much memory unused, with the #SBATCH lines to use."""
    from job_submit.digest.mailing import Mailing
    from job_submit.digest.sending import MailRefused

    mailing = Mailing(invocation.config, invocation.store, invocation.cluster, time.time())
    mails = mailing.due(user, warn)
    if dry_run:
        for due in mails:
            headers = [f"{name}: {due.mail[name]}" for name in ("From", "To", "Subject")]
            for line in (*headers, "", *due.mail.get_content().splitlines(), ""):
                say(line)
        return warn(f"{len(mails):,} mails are due; none was sent")
    sent = refused = 0
    for due in mails:
        try:
            if mailing.deliver(due):
                sent += 1
                say(f"mailed {due.mail['To']}")
        except MailRefused as error:
            refused += 1
            warn(str(error))
    say(f"sent {sent:,} mails")
    if refused:
        raise SlurmfitError(f"{refused:,} were refused. Give those users an alias, or list them in `digest.opt_out`.")
