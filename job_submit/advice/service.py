"""`slurmfit advise`: predict and explain over HTTP, each for the caller's own jobs only."""

import json
import pwd
import socket
import threading
import time
from collections import defaultdict, deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from feature_store.errors import SlurmfitError
from feature_store.store import Store
from feature_store.store_terms import StoreError
from feature_store.units import MINUTE
from job_submit.admin.explanation import explain_job
from job_submit.advice.munge import MungeError, unseal
from job_submit.advice.prediction import predict_job
from job_submit.complaints import log
from job_submit.policy.config import Config

MAX_REQUEST_BYTES = 16 * 1024
MAX_CONNECTIONS = 32
CONNECTION_LIFE_S = 10


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class AdviceServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, config: Config, store: Store, cluster_name: str | None) -> None:
        self.config, self.store, self.cluster_name = config, store, cluster_name
        self._asked_at: defaultdict[int, deque[float]] = defaultdict(deque)
        self._lock = threading.Lock()
        self._open: dict[Any, float] = {}
        address = (config.settings.advice.host, config.settings.advice.port)
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise SlurmfitError(
                f"cannot listen on {address[0]}:{address[1]}: {error.strerror}. Check [advice]."
            ) from None

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._lock:
            # The oldest makes way, so that idle connections cannot shut others out.
            if len(self._open) >= MAX_CONNECTIONS:
                self._cut(next(iter(self._open)))
            self._open[request] = time.monotonic()
        return True

    def service_actions(self) -> None:
        with self._lock:
            for request in [each for each, since in self._open.items() if time.monotonic() - since > CONNECTION_LIFE_S]:
                self._cut(request)

    def _cut(self, request: socket.socket) -> None:
        del self._open[request]
        try:
            request.shutdown(socket.SHUT_RDWR)
        except OSError:
            return

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._open.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is not worth a traceback."""

    def admit(self, uid: int) -> None:
        now, allowed = time.monotonic(), self.config.settings.advice.requests_per_minute
        with self._lock:
            recent = self._asked_at[uid]
            while recent and recent[0] < now - MINUTE:
                recent.popleft()
            if len(recent) >= allowed:
                raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, f"the limit is {allowed} requests a minute. Wait a little.")
            recent.append(now)


class _Handler(BaseHTTPRequestHandler):
    server: AdviceServer

    def do_POST(self) -> None:
        try:
            status, answer = HTTPStatus.OK, self._answer()
        except Refusal as refusal:
            status, answer = refusal.status, {"error": str(refusal)}
        except StoreError as error:
            log.error("%s", error)
            status, answer = HTTPStatus.SERVICE_UNAVAILABLE, {"error": "the store is down. Try again later."}
        except SlurmfitError as error:
            status, answer = HTTPStatus.UNPROCESSABLE_ENTITY, {"error": str(error)}
        except Exception as error:
            log.error("could not answer a request: %r", error)
            status, answer = HTTPStatus.INTERNAL_SERVER_ERROR, {"error": "the service failed. Tell your admin."}
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _answer(self) -> dict[str, Any]:
        server, length = self.server, self.headers.get("Content-Length", "")
        if self.path not in ("/v1/predict", "/v1/explain"):
            raise Refusal(HTTPStatus.NOT_FOUND, "the routes are /v1/predict and /v1/explain.")
        if not length.isdecimal() or len(length) > 9 or int(length) > MAX_REQUEST_BYTES:
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"give a Content-Length of at most {MAX_REQUEST_BYTES}.")
        try:
            uid, payload = unseal(self.rfile.read(int(length)), server.config.settings.advice.munge_socket)
            user = pwd.getpwuid(uid).pw_name
        except (MungeError, KeyError) as error:
            raise Refusal(HTTPStatus.UNAUTHORIZED, f"cannot tell who is asking: {error}") from None
        server.admit(uid)
        try:
            fields = dict(json.loads(payload))
        except (ValueError, TypeError, RecursionError):
            raise Refusal(HTTPStatus.BAD_REQUEST, "the credential must hold a JSON object.") from None
        if self.path == "/v1/explain":
            return explain_job(server.store, server.cluster_name, str(fields.get("job_id")), owner=user)
        return predict_job(server.config, server.cluster_name, user, fields)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""
