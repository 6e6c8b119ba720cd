"""The chance that a job's use of one resource exceeds each rung of a ladder."""

from bisect import bisect_left
from math import exp

import numpy as np
from msgspec import Struct

from trainer.inputs import USUAL_USE, Floats


class Outlook(Struct, frozen=True, gc=False):
    """One resource. Sizes are multiples of the request, and the same ladder serves for arrays of jobs."""

    ladder: Floats
    chances: Floats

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
