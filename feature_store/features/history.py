"""The windows of every group, in memory, for walking through runs in the order in which they ended."""

from collections import defaultdict

from feature_store.features.entries import entry_of
from feature_store.features.updates import NO_WINDOW, Window, keyed_entries, updated
from feature_store.records import Run

# Bounds the memory of a group that nobody asks about.
MOST_UNMERGED = 128


class History:
    def __init__(self) -> None:
        self._windows: dict[int, Window] = {}
        # Entries are merged only when a window is wanted, since many runs may end between two looks.
        self._unmerged: defaultdict[int, list[bytes]] = defaultdict(list)

    def add(self, run: Run) -> None:
        self._add(keyed_entries(run))

    def add_to_program(self, run: Run) -> None:
        """All that other users' jobs see of it."""
        self._add([(run.program, entry_of(run))])

    def window(self, key: int) -> Window:
        if entries := self._unmerged.pop(key, None):
            self._windows[key] = updated(self._windows.get(key, NO_WINDOW).content, tuple(entries))
        return self._windows.get(key, NO_WINDOW)

    def _add(self, keyed: list[tuple[int, bytes]]) -> None:
        for key, entry in keyed:
            (entries := self._unmerged[key]).append(entry)
            if len(entries) == MOST_UNMERGED:
                self.window(key)
