"""The answers to predict and explain, the same whether an admin reads the store or a user asks the service."""

import time
from typing import Any

import msgspec

from feature_store.clusters import local_cluster
from feature_store.errors import SlurmfitError
from feature_store.store import Store
from job_submit.admin.explanation import explain, explanation_lines
from job_submit.advice.prediction import predict, prediction_lines
from job_submit.policy.config import Config
from job_submit.server.protocol import PROTOCOL, parse_request


def explain_job(store: Store, cluster_name: str | None, job_id: str, owner: str | None) -> dict[str, Any]:
    with store.transaction() as connection:
        reference = job_id[:64].encode("ascii", errors="replace").decode().replace("\0", "?")
        story = explain(connection, local_cluster(connection, cluster_name), reference, owner)
    return {"result": msgspec.to_builtins(story), "lines": list(explanation_lines(story))}


def predict_job(
    store: Store, config: Config, cluster_name: str | None, user: str, fields: dict[str, Any]
) -> dict[str, Any]:
    """`fields` are those of the hook's request. Whatever user they name, the answer is for `user`."""
    # The hook sends each byte of its text as one character.
    as_sent = {
        name: value.encode(errors="replace").decode("latin-1") if isinstance(value, str) else value
        for name, value in (fields | {"user": user, "protocol": PROTOCOL, "id": "advice"}).items()
    }
    try:
        hook = parse_request(msgspec.json.encode(as_sent))
    except (ValueError, OverflowError) as error:
        raise SlurmfitError(f"that is not a request that Slurm would take: {error}. Check its numbers.") from None
    with store.transaction() as connection:
        prediction = predict(connection, config, local_cluster(connection, cluster_name), hook, time.time())
    return {"result": msgspec.to_builtins(prediction), "lines": list(prediction_lines(prediction))}
