import time

import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import say


@click.command()
@click.argument("user")
@pass_invocation
def command(invocation: Invocation, user: str) -> None:
    """Remove one user's jobs so far from the store, on every cluster, and keep them from coming back."""
    from feature_store.db.erasure import forget_user

    invocation.catch_up()
    runs, decisions = forget_user(invocation.store, user, time.time())
    # It names users, and a server that is stopped would leave it as it is. A server writes it again from the store.
    invocation.config.state.outcomes.unlink(missing_ok=True)
    say(f"removed {runs:,} runs and {decisions:,} decisions of {user}")
