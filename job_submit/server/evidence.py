"""The forecast behind a decision, kept in the log and read back by explain."""

import zlib
from typing import NamedTuple

import numpy as np

from trainer.forecast import Forecast
from trainer.inputs import LADDER, RUNGS, Floats
from trainer.outlook import Outlook

_NO_CHANCES = np.full(RUNGS, np.nan, np.float32).tobytes()


class Evidence(NamedTuple):
    memory: Outlook | None
    time: Outlook | None
    inputs: Floats

    def chance_above(self, resource: int, share: float) -> float | None:
        outlook = (self.memory, self.time)[resource]
        return outlook.chance_above(share) if outlook else None


def pack_evidence(expected: Forecast) -> bytes | None:
    memory, time = expected.memory, expected.time
    if not (memory or time):
        return None
    return (
        (memory.packed_chances if memory else _NO_CHANCES)
        + (time.packed_chances if time else _NO_CHANCES)
        + expected.rows
    )


def unpack_evidence(stored: bytes) -> Evidence:
    """The store holds it compressed."""
    values = np.frombuffer(zlib.decompress(stored), np.float32)
    chances, inputs = values[: 2 * RUNGS].reshape(2, -1), values[2 * RUNGS :].reshape(2, -1)
    memory, time = (
        None if np.isnan(row[0]) else Outlook.of(np.exp(ladder), row)
        for ladder, row in zip(inputs[:, LADDER], chances, strict=True)
    )
    return Evidence(memory, time, inputs)
