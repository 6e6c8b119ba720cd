"""The windows of every group, in memory, for walking through runs in the order in which they ended."""

from collections.abc import Sequence

from feature_store.features.entries import entry_of
from feature_store.features.families import keys_of
from feature_store.features.summaries import NO_SUMMARY, summarise
from feature_store.features.windows import merged
from feature_store.records import Run


class History:
    def __init__(self) -> None:
        self._windows: dict[int, bytes] = {}
        # Entries are merged only when a summary is wanted, since many runs may end between two looks.
        self._unmerged: dict[int, list[bytes]] = {}
        self._summaries: dict[int, bytes] = {}

    def add(self, run: Run) -> None:
        entry = entry_of(run)
        for key in keys_of(run.submission):
            self._unmerged.setdefault(key, []).append(entry)

    def summaries(self, keys: Sequence[int]) -> bytes:
        """Joined, in the order of the keys."""
        for key in keys:
            if entries := self._unmerged.pop(key, None):
                window = self._windows[key] = merged(self._windows.get(key, b""), entries)
                self._summaries[key] = summarise(window)
        return b"".join([self._summaries.get(key, NO_SUMMARY) for key in keys])
