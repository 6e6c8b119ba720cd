"""The largest sizes that a family's recent runs declared.

The runs that give the same hints form a group of their own, whose entries end in the hints' logarithms. Its summary
changes with the runs, so a job that is larger than all of them is known as such before any size model is fitted.
"""

from typing import NamedTuple

import numpy as np

from feature_store.features.entries import ENTRY, ENTRY_FIELDS, FAILED
from feature_store.features.summaries import NO_SUMMARY, Summary, unpack_summaries
from feature_store.features.windows import HEADER, merged
from feature_store.resource import RESOURCES

# Sizes vary more than a usual window would show.
HINTED_RUNS = 64


class SizesSeen(NamedTuple):
    """For one resource."""

    runs: Summary
    # Logarithms, in the order of the hints' names.
    largest: list[float]


def split_window(window: bytes, entry_size: int) -> tuple[bytes, bytes]:
    """A usual window of the runs, and the largest sizes for each resource, which follow its summary."""
    hint_count = (entry_size - ENTRY.size) // 4
    entries = np.frombuffer(window, [*ENTRY_FIELDS, ("hints", ">f4", (hint_count,))], offset=HEADER.size)
    largest = np.zeros((len(RESOURCES), hint_count), "<f4")
    for resource in RESOURCES:
        known = ~np.isnan(entries["sizes"][:, resource, 0])
        # A run that failed did not do all of its work.
        whole = known & (entries["flags"] & FAILED == 0)
        if (rows := whole if whole.any() else known).any():
            largest[resource] = entries["hints"][rows].max(axis=0)
    usual = [window[start : start + ENTRY.size] for start in range(HEADER.size, len(window), entry_size)]
    return merged(b"", usual), largest.tobytes()


def unpack_sizes_seen(stored: bytes, hint_count: int) -> list[SizesSeen]:
    """One for each resource. A stored summary may have other figures before each one's largest sizes."""
    largest = np.frombuffer(stored[len(NO_SUMMARY) :], "<f4").reshape(len(RESOURCES), -1)[:, -hint_count:]
    return list(map(SizesSeen, unpack_summaries(stored[: len(NO_SUMMARY)]), largest.tolist()))
