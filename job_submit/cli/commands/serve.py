import click

from job_submit.cli.invocation import Invocation, pass_invocation


@click.command()
@pass_invocation
def command(invocation: Invocation) -> None:
    """Answer the hook, in the foreground. SIGHUP reloads the policy."""
    from job_submit.server.daemon import Server
    from job_submit.state.problem_log import log_to_stderr

    log_to_stderr()
    Server(invocation.config).run()
