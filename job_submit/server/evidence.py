"""The forecast behind a decision, as the log keeps it: the chances of each resource, then the inputs of each.

The basis of each comes last. Older evidence has none, and is told by its length, since the bases end in half a float.
"""

import struct
import zlib

import numpy as np

from feature_store.resource import RESOURCES
from trainer.features.inputs import LIMITS, Floats
from trainer.features.limits import LIMIT_COUNT
from trainer.features.size_model import Basis, Method
from trainer.model.curve import Curve
from trainer.model.forecast import Forecast

_NO_CHANCES = np.full(LIMIT_COUNT, np.nan, np.float32)
_BASIS, _METHODS = struct.Struct("<BH"), list(Method)


def pack_evidence(expected: Forecast) -> bytes | None:
    if not any(expected.curves):
        return None
    chances = [curve.chances if curve else _NO_CHANCES for curve in expected.curves]
    bases = [_BASIS.pack(_METHODS.index(method), runs) for method, runs in expected.bases]
    return b"".join([each.tobytes() for each in (*chances, expected.inputs)] + bases)


def _parts(stored: bytes) -> tuple[bytes, bytes]:
    content = zlib.decompress(stored)
    end = len(content) - (len(RESOURCES) * _BASIS.size if len(content) % 4 else 0)
    return content[:end], content[end:]


def unpack_bases(stored: bytes) -> list[Basis]:
    """One for each resource, or none for older evidence."""
    return [Basis(_METHODS[method], runs) for method, runs in _BASIS.iter_unpack(_parts(stored)[1])]


def unpack_evidence(stored: bytes) -> tuple[list[Curve | None], Floats]:
    """The curves, and the inputs as the decision's model lays them out. The store holds them compressed."""
    values = np.frombuffer(_parts(stored)[0], np.float32)
    chances, inputs = (part.reshape(len(RESOURCES), -1) for part in np.split(values, [len(RESOURCES) * LIMIT_COUNT]))
    limits = np.exp(inputs[:, LIMITS])
    return [None if np.isnan(chances[each, 0]) else Curve(limits[each], chances[each]) for each in RESOURCES], inputs
