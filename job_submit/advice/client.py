"""Asks the advice service, from a login node."""

import json
import time
from http.client import HTTPConnection, HTTPException
from typing import Any

from feature_store.errors import SlurmfitError
from job_submit.advice.munge import seal
from job_submit.config.settings import Advice

CONNECT_TIMEOUT_S, ANSWER_TIMEOUT_S = 1, 5
RETRY_S = 2


def ask(settings: Advice, question: str, fields: dict[str, Any], timeout_s: float = ANSWER_TIMEOUT_S) -> dict[str, Any]:
    """Asks again, for up to `timeout_s`, while the service says that it is busy."""
    deadline = time.monotonic() + timeout_s
    answer, busy = _post(settings, question, fields, timeout_s)
    while busy and time.monotonic() < deadline:
        time.sleep(RETRY_S)
        answer, busy = _post(settings, question, fields, timeout_s)
    if "error" in answer:
        raise SlurmfitError(answer["error"])
    return answer


def _post(settings: Advice, question: str, fields: dict[str, Any], timeout_s: float) -> tuple[dict[str, Any], bool]:
    # Before connecting, because a crowded service drops connections that are idle.
    credential = seal(json.dumps(fields).encode(), settings.munge_socket)
    connection = HTTPConnection(settings.host, settings.port, timeout=CONNECT_TIMEOUT_S)
    try:
        connection.connect()
        connection.sock.settimeout(timeout_s)
        connection.request("POST", f"/v1/{question}", credential)
        response = connection.getresponse()
        return json.load(response), "Retry-After" in response.headers
    except (OSError, HTTPException, ValueError):
        raise SlurmfitError(
            f"the advice service at {settings.host}:{settings.port} does not answer. "
            "Ask your admin to start `slurmfit advise`; submitting jobs does not need it."
        ) from None
    finally:
        connection.close()
