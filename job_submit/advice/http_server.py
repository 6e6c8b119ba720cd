"""Waitress, with errors in JSON and a limit on connections that idle clients cannot use up."""

# Waitress has no type annotations.
# mypy: disable-error-code="import-untyped, misc"

import json
import logging
from wsgiref.types import WSGIApplication

from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.server import TcpWSGIServer
from waitress.task import ErrorTask

from feature_store.errors import SlurmfitError
from job_submit.state.problem_log import log

MAX_REQUEST_BYTES = 16 * 1024
MAX_IDLE_CONNECTIONS = 32
CONNECTION_LIFE_S = 10
THREADS = 8


class _JsonErrorTask(ErrorTask):
    def execute(self) -> None:
        error = self.request.error
        message = f"{error.reason.lower()}. Send an HTTP request with at most {MAX_REQUEST_BYTES} bytes in its body."
        self.status, self.close_on_finish = f"{error.code} {error.reason}", True
        self.response_headers = [("Content-Type", "application/json")]
        self.write(json.dumps({"error": message}).encode())


class _Channel(HTTPChannel):
    error_task_class = _JsonErrorTask


class _Server(TcpWSGIServer):
    channel_class = _Channel

    def maintenance(self, now: float) -> None:
        # Waitress would stop accepting when full. Here the oldest idle connections make way.
        idle = [channel for channel in self.active_channels.values() if not channel.requests]
        for newer, channel in enumerate(reversed(idle)):
            if newer >= MAX_IDLE_CONNECTIONS or now - channel.creation_time > CONNECTION_LIFE_S:
                channel.will_close = True


def serve(app: WSGIApplication, host: str, port: int) -> None:
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    sockets: dict[int, object] = {}
    limits = {"max_request_body_size": MAX_REQUEST_BYTES + 1, "cleanup_interval": 0, "log_socket_errors": False}
    try:
        _Server(app, map=sockets, host=host, port=port, ipv6=False, threads=THREADS, **limits)
    except (OSError, ValueError) as error:
        raise SlurmfitError(f"cannot listen on {host}:{port}: {str(error).rstrip('.')}. Check [advice].") from None
    log.info("advising on %s:%d", host, port)
    wasyncore.loop(timeout=1, map=sockets)
