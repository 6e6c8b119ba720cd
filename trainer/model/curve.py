"""The chance that use of one resource exceeds each of some limits."""

from bisect import bisect_left
from math import exp, log

import numpy as np
from msgspec import Struct

from trainer.features.inputs import Floats

# Limits and uses are float32, so one that equals another may read a little above or below it.
ROUNDING = 1.0001
USUAL_USE = "median_use.similar_3"


class Curve(Struct, frozen=True, gc=False, eq=False):
    """Of one job, or of many with a row each. Limits are rising multiples of the request."""

    limits: Floats
    chances: Floats

    def chance_above(self, share: float) -> float:
        """The chance of exceeding the highest limit that is not above this multiple of the request."""
        below = int(self.limits.searchsorted(share * ROUNDING, side="right"))
        return self.chances.item(below - 1) if below else 1.0

    def quantile(self, share: float, usual: float) -> float:
        """The multiple of the request that `share` of such jobs stay within, or the highest limit.

        `usual` is the value of the feature USUAL_USE.
        """
        sizes, within = self._distribution(usual)
        return exp(float(np.interp(share, within, sizes)))

    def share_within(self, multiple: float, usual: float) -> float:
        """The inverse of `quantile`."""
        return float(np.interp(log(multiple), *self._distribution(usual)))

    def _distribution(self, usual: float) -> tuple[list[float], list[float]]:
        sizes, within = np.log(self.limits).tolist(), [0, *(1 - self.chances).tolist()]
        sizes.insert(0, min(sizes[0] - 2, usual - 0.1))
        # Limits are far apart. Between the two around what similar jobs usually use, that marks the middle.
        if usual < sizes[-1]:
            above = bisect_left(sizes, usual)
            sizes.insert(above, usual)
            within.insert(above, (within[above - 1] + within[above]) / 2)
        return sizes, within
