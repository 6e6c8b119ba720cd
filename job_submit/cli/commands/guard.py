import click

from job_submit.cli.invocation import Invocation, pass_invocation


@click.command()
@pass_invocation
def command(invocation: Invocation) -> None:
    """Extend and restore capped jobs, in the foreground. When stopped, it restores every job."""
    from job_submit.guardian.daemon import GuardianDaemon
    from job_submit.state.problem_log import log_to_stderr

    log_to_stderr()
    GuardianDaemon(invocation.config).run()
