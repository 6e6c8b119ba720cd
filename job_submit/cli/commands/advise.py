import signal
import sys
from typing import cast

import click

from job_submit.cli.invocation import Invocation, pass_invocation


@click.command()
@pass_invocation
def command(invocation: Invocation) -> None:
    """Answer users and take the agents' reports over HTTP, in the foreground."""
    import falcon

    # Otherwise the first job report would import it, which on a busy host takes longer than a client waits.
    import pandas  # noqa: F401

    from job_submit.advice.http_server import serve
    from job_submit.advice.report_intake import ROUTE, ReportIntake
    from job_submit.advice.service import advice_app
    from job_submit.state.problem_log import log_to_stderr

    log_to_stderr()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    settings = invocation.config.settings.advice
    app = cast(
        "falcon.App[falcon.Request, falcon.Response]",
        advice_app(invocation.config, invocation.store, invocation.cluster_name),
    )
    app.add_route(ROUTE, ReportIntake(invocation.store, invocation.cluster_name, settings.munge_socket))
    serve(app, settings.host, settings.port)
