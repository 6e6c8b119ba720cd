"""How runs change the windows and summaries of their groups, whether in the store or in memory."""

import struct
from collections.abc import Iterable
from functools import lru_cache

from msgspec import Struct

from feature_store.features.entries import ENTRY, entry_of
from feature_store.features.families import NO_KEY, USUAL_GROUPS, hint_logarithms, keys_of
from feature_store.features.sizes_seen import HINTED_RUNS, split_window
from feature_store.features.summaries import NO_SUMMARY, summarise
from feature_store.features.windows import WINDOW_RUNS, merged
from feature_store.records import Run

# Few enough for their arrays to stay in the processor's cache.
_WINDOWS_AT_ONCE = 250


def keyed_entries(run: Run) -> list[tuple[int, bytes]]:
    entry, keys = entry_of(run), keys_of(run.request)
    keyed = [(key, entry) for key in keys[:USUAL_GROUPS] if key != NO_KEY]
    if len(keys) > USUAL_GROUPS:
        hints = hint_logarithms(run.size_hints).values()
        keyed.append((keys[-1], entry + struct.pack(f">{len(hints)}f", *hints)))
    return keyed


class Window(Struct, gc=False, eq=False):
    """A group at one moment. Its summary is empty until `add_summaries` has seen it."""

    content: bytes = b""
    entry_size: int = ENTRY.size
    summary: bytes = b""


NO_WINDOW = Window(summary=NO_SUMMARY)


# Several of a job's groups often have just the same runs.
@lru_cache(maxsize=USUAL_GROUPS)
def updated(content: bytes, entries: tuple[bytes, ...]) -> Window:
    size = len(entries[0])
    return Window(merged(content, entries, WINDOW_RUNS if size == ENTRY.size else HINTED_RUNS), size)


def add_summaries(windows: Iterable[Window]) -> None:
    lacking = list({window for window in windows if not window.summary})
    for start in range(0, len(lacking), _WINDOWS_AT_ONCE):
        some = lacking[start : start + _WINDOWS_AT_ONCE]
        split = [
            (each.content, b"") if each.entry_size == ENTRY.size else split_window(each.content, each.entry_size)
            for each in some
        ]
        for window, summary, (_, sizes) in zip(some, summarise([each for each, _ in split]), split, strict=True):
            window.summary = summary + sizes
