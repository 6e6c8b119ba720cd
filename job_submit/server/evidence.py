"""The forecast behind a decision, as the log keeps it: the chances of each resource, then the inputs of each."""

import zlib

import numpy as np

from feature_store.resource import RESOURCES
from trainer.features.inputs import LIMITS, Floats
from trainer.features.limits import LIMIT_COUNT
from trainer.model.curve import Curve
from trainer.model.forecast import Forecast

_NO_CHANCES = np.full(LIMIT_COUNT, np.nan, np.float32)


def pack_evidence(expected: Forecast) -> bytes | None:
    if not any(expected.curves):
        return None
    chances = [curve.chances if curve else _NO_CHANCES for curve in expected.curves]
    return b"".join([each.tobytes() for each in (*chances, expected.inputs)])


def unpack_evidence(stored: bytes) -> tuple[list[Curve | None], Floats]:
    """The curves, and the inputs as the decision's model lays them out. The store holds them compressed."""
    values = np.frombuffer(zlib.decompress(stored), np.float32)
    chances, inputs = (part.reshape(len(RESOURCES), -1) for part in np.split(values, [len(RESOURCES) * LIMIT_COUNT]))
    limits = np.exp(inputs[:, LIMITS])
    return [None if np.isnan(chances[each, 0]) else Curve(limits[each], chances[each]) for each in RESOURCES], inputs
