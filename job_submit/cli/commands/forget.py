import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import say


@click.command()
@click.argument("user")
@pass_invocation
def command(invocation: Invocation, user: str) -> None:
    """Remove one user's runs, features and decisions from the store, on every cluster."""
    from feature_store.db.erasure import remove_user

    invocation.catch_up()
    with invocation.store.transaction() as connection:
        runs, decisions = remove_user(connection, user)
    say(f"removed {runs:,} runs and {decisions:,} decisions of {user}")
