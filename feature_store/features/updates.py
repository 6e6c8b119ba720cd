"""How runs change the windows and summaries of their groups, whether in the store or in memory."""

import struct
from functools import lru_cache

from feature_store.features.entries import ENTRY, entry_of
from feature_store.features.families import NO_KEY, USUAL_GROUPS, hint_logarithms, keys_of
from feature_store.features.size_fits import FITTED_RUNS, summarise_with_fit
from feature_store.features.summaries import summarise
from feature_store.features.windows import merged
from feature_store.records import Run


def keyed_entries(run: Run) -> list[tuple[int, bytes]]:
    entry, hints = entry_of(run), hint_logarithms(run.size_hints).values()
    entries = [entry] * USUAL_GROUPS + ([entry + struct.pack(f">{len(hints)}f", *hints)] if hints else [])
    return [each for each in zip(keys_of(run.request), entries, strict=True) if each[0] != NO_KEY]


# Several of a job's groups often have just the same runs.
@lru_cache(maxsize=USUAL_GROUPS)
def updated(window: bytes, entries: tuple[bytes, ...]) -> tuple[bytes, bytes]:
    """The group's new window, and its summary."""
    if len(entries[0]) == ENTRY.size:
        window = merged(window, entries)
        return window, summarise(window)
    window = merged(window, entries, FITTED_RUNS)
    return window, summarise_with_fit(window, len(entries[0]))
