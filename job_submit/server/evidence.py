"""The forecast behind a decision, kept small for the log and read back by explain."""

from typing import NamedTuple

import numpy as np

from trainer.forecast import Forecast
from trainer.inputs import LADDER, RUNGS, Floats
from trainer.outlook import Outlook

_NO_CHANCES = np.full(RUNGS, np.nan, np.float32)


class Evidence(NamedTuple):
    memory: Outlook | None
    time: Outlook | None
    inputs: Floats

    def chance_above(self, resource: int, share: float) -> float | None:
        outlook = (self.memory, self.time)[resource]
        # Half precision may have moved the rung that the limit came from to just above it.
        return outlook.chance_above(share * 1.005) if outlook else None


def pack_evidence(expected: Forecast) -> bytes | None:
    if not (expected.memory or expected.time):
        return None
    chances = [outlook.chances if outlook else _NO_CHANCES for outlook in (expected.memory, expected.time)]
    return np.frombuffer(b"".join([*chances, expected.inputs]), "f").astype("<f2").tobytes()  # type: ignore[list-item]


def unpack_evidence(content: bytes) -> Evidence:
    values = np.frombuffer(content, "<f2").astype(np.float32)
    chances, inputs = values[: 2 * RUNGS].reshape(2, -1), values[2 * RUNGS :].reshape(2, -1)
    memory, time = (
        None if np.isnan(row[0]) else Outlook(np.exp(ladder), row)
        for ladder, row in zip(inputs[:, LADDER], chances, strict=True)
    )
    return Evidence(memory, time, inputs)
