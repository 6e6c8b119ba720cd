from functools import cache

import click
from msgspec.structs import replace

from feature_store.slurm import commands as slurm
from job_submit.cli.invocation import Invocation, pass_invocation


@cache
def controller_address() -> str:
    return slurm.controller(slurm.settings())[1]


@click.command()
@pass_invocation
def command(invocation: Invocation) -> None:
    """Sample this node's jobs and report them to the advice service, in the foreground."""
    from job_submit.advice.client import ask
    from job_submit.node.agent.daemon import run_agent
    from job_submit.state.problem_log import log_to_stderr

    def send(reports: list[str]) -> list[str]:
        advice = config.settings.advice
        if not config.names_advice_host:
            advice = replace(advice, host=controller_address())
        return list(ask(advice, "node-reports", {"reports": reports})["refused"])

    log_to_stderr()
    config = invocation.config
    run_agent(config.settings.agent, config.state.root, send)
