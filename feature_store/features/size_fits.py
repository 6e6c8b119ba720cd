"""How a family's use grows with its size hints: a least-squares fit of the logarithm of use to those of the hints.

The runs that give the same hints form a group of their own, whose entries end in the hints' logarithms. The fit is made
when that group changes, and is stored as its summary, so the submit path only reads it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feature_store.features.entries import ENTRY, ENTRY_FIELDS, FAILED
from feature_store.features.summaries import NO_SUMMARY, Summary, unpack_summaries
from feature_store.features.windows import HEADER, merged
from feature_store.resource import RESOURCES

# A fit needs more runs than a usual window holds.
FITTED_RUNS = 64
# Slopes count only with so many more runs than unknowns, and with an F statistic that chance seldom reaches.
SPARE_RUNS, LEAST_F = 3, 10
# Keeps hints that differ by a few percent from giving a steep slope.
RIDGE = 0.01


class Trend(NamedTuple):
    """Of one resource in one hint. The slope is 0 where the runs show none."""

    slope: float
    smallest: float
    largest: float


class SizeFit(NamedTuple):
    # The latest runs, as if each had had the largest hints.
    runs: Summary
    trends: list[Trend]


def fit_window(window: bytes, entry_size: int) -> tuple[bytes, bytes]:
    """A usual window of the rescaled runs, and the trends of each resource, which follow its summary."""
    hint_count = (entry_size - ENTRY.size) // 4
    layout = [*ENTRY_FIELDS, ("hints", ">f4", (hint_count,))]
    entries = np.frombuffer(window, layout, offset=HEADER.size).copy()
    hints, trends = entries["hints"].astype(float), np.zeros((len(RESOURCES), 3, hint_count))
    for resource in RESOURCES:
        uses = entries["sizes"][:, resource, 0]
        known = ~np.isnan(uses)
        # A run that failed did not do all of its work.
        whole = known & (entries["flags"] & FAILED == 0)
        if (rows := whole if whole.any() else known).any():
            slopes, largest = slopes_of(hints[rows], uses[rows].astype(float)), hints[rows].max(axis=0)
            trends[resource] = slopes, hints[rows].min(axis=0), largest
            uses += (largest - hints) @ slopes
    packed = entries.tobytes()
    rescaled = [packed[start : start + ENTRY.size] for start in range(0, len(packed), entry_size)]
    return merged(b"", rescaled), trends.astype("<f4").tobytes()


def slopes_of(hints: NDArray[Any], uses: NDArray[Any]) -> NDArray[Any]:
    hints, uses, count = hints - hints.mean(axis=0), uses - uses.mean(), hints.shape[1]
    slopes = np.linalg.solve(hints.T @ hints + RIDGE * np.eye(count), hints.T @ uses)
    spare, unexplained = len(uses) - count - 1, np.square(uses - hints @ slopes).sum()
    is_shown = spare >= SPARE_RUNS and (uses @ uses - unexplained) * spare > LEAST_F * count * unexplained
    return slopes if is_shown else np.zeros(count)


def unpack_fits(stored: bytes) -> list[SizeFit]:
    """One for each resource."""
    trends = np.frombuffer(stored[len(NO_SUMMARY) :], "<f4").reshape(len(RESOURCES), 3, -1).tolist()
    summaries = unpack_summaries(stored[: len(NO_SUMMARY)])
    return [SizeFit(runs=summaries[each], trends=list(map(Trend, *trends[each]))) for each in RESOURCES]
