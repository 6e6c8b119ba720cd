"""Forecasts for recent jobs, each by a model that had not seen the job, beside what happened.

They travel with a model, and the policy sets its prices of risk by them.
"""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feature_store.errors import SlurmfitError
from feature_store.features import MEMORY, TIME
from trainer.dataset import OUTCOME, Dataset, labels
from trainer.inputs import RUNGS, USER_HISTORY
from trainer.model import Model

MAX_TRIALS = 8000
TRIAL = np.dtype(
    [*OUTCOME.descr, ("user_runs", "<f4", 2), ("ladder", "<f4", (2, RUNGS)), ("chances", "<f4", (2, RUNGS))]
)
Trials = NDArray[Any]


def run_trials(model: Model, data: Dataset, part: slice) -> Trials:
    inputs, outcomes = data.inputs[part][-MAX_TRIALS:], data.outcomes[part][-MAX_TRIALS:]
    trials = np.zeros(len(inputs), TRIAL)
    for name in OUTCOME.names or ():
        trials[name] = outcomes[name]
    trials["user_runs"] = inputs[:, :, USER_HISTORY]
    for resource in (MEMORY, TIME):
        outlooks = model.outlooks(inputs[:, resource], resource)
        trials["ladder"][:, resource], trials["chances"][:, resource] = outlooks.swapaxes(0, 1)
    return trials


def log_loss(trials: Trials) -> float:
    """How good the probabilities were, over both resources. Lower is better."""
    losses = []
    for resource in (MEMORY, TIME):
        exceeded, known = labels(trials, resource, trials["ladder"][:, resource])
        chances = trials["chances"][:, resource].clip(1e-4, 1 - 1e-4)
        if known.any():
            losses.append(-np.log(np.where(exceeded, chances, 1 - chances))[known].mean())
    return float(np.mean(losses))


def trials_to_bytes(trials: Trials) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, trials, allow_pickle=False)
    return buffer.getvalue()


def trials_from_bytes(content: bytes) -> Trials:
    try:
        trials: Trials = np.load(io.BytesIO(content), allow_pickle=False).astype(TRIAL, casting="equiv")
    except (ValueError, TypeError, EOFError):
        raise SlurmfitError("the model's trials are damaged. Run `slurmfit train` again.") from None
    return trials
