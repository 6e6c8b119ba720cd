import click

from job_submit.cli.invocation import Invocation, pass_invocation


@click.command()
@pass_invocation
def command(invocation: Invocation) -> None:
    """Sample this node's jobs and report them to the advice service, in the foreground."""
    from job_submit.advice.client import ask
    from job_submit.node.agent.daemon import run_agent
    from job_submit.state.problem_log import log_to_stderr

    def send(reports: list[str]) -> list[str]:
        return list(ask(config.settings.advice, "node-reports", {"reports": reports})["refused"])

    log_to_stderr()
    config = invocation.config
    run_agent(config.settings.agent, config.state.root, send)
