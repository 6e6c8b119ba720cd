import click

from job_submit.admin.invocation import Invocation, pass_invocation


@click.command()
@pass_invocation
def command(invocation: Invocation) -> None:
    """Answer the hook, in the foreground. SIGHUP reloads the policy."""
    from job_submit.complaints import log_to_stderr
    from job_submit.server.daemon import Server

    log_to_stderr()
    Server(invocation.config).run()
