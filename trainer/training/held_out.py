"""Forecasts for recent jobs, each by a model that had not seen the job, beside what happened.

They are stored with a model, to compare it with the next one and to learn size classes from.
"""

import io
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feature_store.errors import SlurmfitError
from feature_store.resource import RESOURCES
from trainer.features.inputs import CURRENT
from trainer.features.limits import LIMIT_COUNT
from trainer.model.model import Model
from trainer.training.dataset import OUTCOME, Dataset

MAX_HELD_OUT = 8000
_OF_JOB = [field for field in OUTCOME.descr if field[0] != "family"]
# The stored layout. The pairs have a value for each resource.
_RECORD = np.dtype(
    [
        *_OF_JOB,
        ("user_runs", "<f4", 2),
        ("ladder", "<f4", (2, LIMIT_COUNT)),
        ("chances", "<f4", (2, LIMIT_COUNT)),
    ]
)
HeldOut = NDArray[Any]
NO_HELD_OUT = np.zeros(0, _RECORD)


class TestedModel(NamedTuple):
    model: Model
    held_out: HeldOut


def forecast_held_out(model: Model, data: Dataset, part: slice) -> HeldOut:
    rows = np.arange(len(data.inputs))[part][-MAX_HELD_OUT:]
    jobs, inputs = np.zeros(len(rows), _RECORD), data.inputs[rows]
    for name, *_ in _OF_JOB:
        jobs[name] = data.outcomes[name][rows]
    jobs["user_runs"] = CURRENT.value(inputs, "run_count.user")
    for resource in RESOURCES:
        curves = model.curves(model.features.taken_from(CURRENT, inputs[:, resource]), resource)
        jobs["ladder"][:, resource], jobs["chances"][:, resource] = curves.limits, curves.chances
    return jobs


def held_out_to_bytes(jobs: HeldOut) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, jobs, allow_pickle=False)
    return buffer.getvalue()


def held_out_from_bytes(content: bytes) -> HeldOut:
    try:
        jobs: HeldOut = np.load(io.BytesIO(content), allow_pickle=False).astype(_RECORD, casting="equiv")
    except (ValueError, TypeError, EOFError):
        raise SlurmfitError("the model's held-out forecasts are damaged. Run `slurmfit train` again.") from None
    return jobs
