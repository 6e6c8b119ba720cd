import signal
import sys

import click

from job_submit.admin.invocation import Invocation, pass_invocation


@click.command()
@pass_invocation
def command(invocation: Invocation) -> None:
    """Serve predict and explain to users over HTTP, in the foreground."""
    from job_submit.advice.service import AdviceServer
    from job_submit.complaints import log, log_to_stderr

    log_to_stderr()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with AdviceServer(invocation.config, invocation.store, invocation.cluster_name) as server:
        log.info("advising on %s:%d", *server.server_address[:2])
        server.serve_forever()
