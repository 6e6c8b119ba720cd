"""A group's window: the entries of its latest runs, and its largest uses over two months.

Merging is idempotent, and commutative between runs, so the order of ingest does not matter.
The layout is stored, and so is fixed.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterable
from math import inf

from feature_store.features.entries import ENTRY, FLAGS_AT, MEASURED
from feature_store.units import DAY

WINDOW_RUNS = 16
# The largest use is also kept for four periods, since a spell of quick failures can flush a window.
PERIODS, PERIOD_S = 4, 15 * DAY
# For each period, the largest use and the largest share of the request, of memory and then of time.
PEAKS_IN_PERIOD = 4
# The newest period's number, then the peaks, newest first. The entries follow, newest first.
HEADER = struct.Struct(f">I{PERIODS * PEAKS_IN_PERIOD}f")
_NO_PEAKS = [-inf] * (PERIODS * PEAKS_IN_PERIOD)


def merged(window: bytes, added: Iterable[bytes], runs: int = WINDOW_RUNS) -> bytes:
    """An empty window is one with no runs yet. A group's entries all have one length.

    A run's new entry replaces its old one. A peak that it lowers stays if the period has more runs than the window.
    """
    new = sorted(set(added), reverse=True)
    size, entries = len(new[0]), b"".join(new) + window[HEADER.size :]
    # Runs mostly come in the order in which they ended, and then only go in front.
    if new[-1][:FLAGS_AT] <= window[HEADER.size : HEADER.size + FLAGS_AT]:
        old = [window[start : start + size] for start in range(HEADER.size, len(window), size)]
        runs_added = {entry[:FLAGS_AT] for entry in new}
        both = sorted(new + [entry for entry in old if entry[:FLAGS_AT] not in runs_added], reverse=True)
        if len(both) < len(new) + len(old):
            window, new = _without_peaks_after(window, old[runs - 1 : runs]), both
        entries = b"".join(both)
    # Older runs stay for as long as the latest have too few measured peaks.
    measured = [at for at, flags in enumerate(entries[FLAGS_AT::size]) if flags & MEASURED][:runs]
    older = [entries[at * size : (at + 1) * size] for at in measured[bisect_left(measured, runs) :]]
    return b"".join([_merged_header(window, new), entries[: runs * size], *older])


def _without_peaks_after(window: bytes, last_in_order: list[bytes]) -> bytes:
    """A header without the periods of which the window has every run. With no last entry, it is not full."""
    period, *peaks = HEADER.unpack_from(window)
    whole = period - ENTRY.unpack_from(last_in_order[0])[0] // PERIOD_S if last_in_order else PERIODS
    return HEADER.pack(period, *_NO_PEAKS[: whole * PEAKS_IN_PERIOD], *peaks[whole * PEAKS_IN_PERIOD :])


def _merged_header(window: bytes, newest_first: list[bytes]) -> bytes:
    old_period, *peaks = HEADER.unpack_from(window) if window else (0, *_NO_PEAKS)
    period = int(max(old_period, ENTRY.unpack_from(newest_first[0])[0] // PERIOD_S))
    peaks = (_NO_PEAKS[: (period - int(old_period)) * PEAKS_IN_PERIOD] + peaks)[: len(_NO_PEAKS)]
    for end_time, _, _, memory, asked_memory, _, time, asked_time, _ in map(ENTRY.unpack_from, newest_first):
        age = period - end_time // PERIOD_S
        if age >= PERIODS:
            break
        for place, value in enumerate((memory, memory - asked_memory, time, time - asked_time), age * PEAKS_IN_PERIOD):
            if value > peaks[place]:
                peaks[place] = value
    return HEADER.pack(period, *peaks)


def last_end_time(window: bytes) -> int:
    end_time: int = ENTRY.unpack_from(window, HEADER.size)[0]
    return end_time
