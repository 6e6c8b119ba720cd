"""The chance that a job's use of one resource exceeds each rung of a ladder."""

from bisect import bisect_left
from math import exp

import numpy as np
from msgspec import Struct

from trainer.inputs import RUNGS, USUAL_USE, Floats

# Of many jobs: for each, its ladder and then its chances.
Outlooks = Floats


class Outlook(Struct, frozen=True, gc=False):
    """One resource of one job. Sizes are multiples of the request."""

    # The ladder, then the chances, as float32. Making arrays would take longer than scoring the trees.
    packed: bytes

    @classmethod
    def of(cls, ladder: Floats, chances: Floats) -> "Outlook":
        return cls(np.array([ladder, chances], np.float32).tobytes())

    @property
    def packed_chances(self) -> bytes:
        return self.packed[4 * RUNGS :]

    @property
    def ladder(self) -> Floats:
        return np.frombuffer(self.packed, np.float32, RUNGS)

    @property
    def chances(self) -> Floats:
        return np.frombuffer(self.packed_chances, np.float32)

    def chance_above(self, share: float) -> float:
        """The chance of exceeding the highest rung that is not above this multiple of the request."""
        rung = int(self.ladder.searchsorted(share * 1.0001, side="right"))
        return self.chances.item(rung - 1) if rung else 1.0


def quantile(outlook: Outlook, inputs: Floats, share: float) -> float:
    """The multiple of the request that `share` of such jobs stay within, or the top of the ladder."""
    sizes, within = np.log(outlook.ladder).tolist(), [0, *(1 - outlook.chances).tolist()]
    usual = inputs.item(USUAL_USE)
    sizes.insert(0, min(sizes[0] - 2, usual - 0.1))
    # Rungs are far apart. Between the two around what similar jobs usually use, that marks the middle.
    if usual < sizes[-1]:
        above = bisect_left(sizes, usual)
        sizes.insert(above, usual)
        within.insert(above, (within[above - 1] + within[above]) / 2)
    return exp(float(np.interp(share, within, sizes)))
