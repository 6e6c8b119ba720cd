"""Asks the advice service, from a login node."""

import json
from http.client import HTTPConnection, HTTPException
from typing import Any

from feature_store.errors import SlurmfitError
from job_submit.advice.munge import seal
from job_submit.config.settings import Advice

CONNECT_TIMEOUT_S, ANSWER_TIMEOUT_S = 1, 5


def ask(settings: Advice, question: str, fields: dict[str, Any]) -> dict[str, Any]:
    connection = HTTPConnection(settings.host, settings.port, timeout=CONNECT_TIMEOUT_S)
    try:
        connection.connect()
        connection.sock.settimeout(ANSWER_TIMEOUT_S)
        connection.request("POST", f"/v1/{question}", seal(json.dumps(fields).encode(), settings.munge_socket))
        answer: dict[str, Any] = json.load(connection.getresponse())
    except (OSError, HTTPException, ValueError):
        raise SlurmfitError(
            f"the advice service at {settings.host}:{settings.port} does not answer. "
            "Ask your admin to start `slurmfit advise`; submitting jobs does not need it."
        ) from None
    finally:
        connection.close()
    if "error" in answer:
        raise SlurmfitError(answer["error"])
    return answer
