"""Counts what a reader read and skipped."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial

from feature_store.records import Run

LINES_SHOWN = 5


@dataclass
class ReadCounts:
    rows: int = 0
    runs: int = 0
    measured: int = 0
    named: int = 0
    with_memory: int = 0
    with_time_limit: int = 0
    # Of JobName, Account, Partition and QOS, those in which a fixed width shortened a value.
    cut_columns: set[str] = field(default_factory=set)
    # Runs that the store left out, because their owners were forgotten.
    forgotten: int = 0
    # Headers below the first that name other columns.
    new_headers: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    _places: defaultdict[str, list[str]] = field(default_factory=partial(defaultdict, list))

    def count(self, run: Run) -> None:
        self.runs += 1
        self.measured += run.peak_trusted
        self.named += bool(run.name)
        self.with_memory += bool(run.requested_memory_mib)
        self.with_time_limit += bool(run.time_limit_s)

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        if len(self._places[reason]) < LINES_SHOWN:
            self._places[reason].append(place)

    def include(self, later: "ReadCounts") -> None:
        """Add the rows of a later part of the export. Its runs are counted as they are used."""
        self.rows += later.rows
        self.skipped += later.skipped
        for reason, places in later._places.items():
            self._places[reason] = (self._places[reason] + places)[:LINES_SHOWN]

    def skipped_lines(self) -> list[str]:
        return [
            f"skipped {count:,}, {reason}: {', '.join(self._places[reason])}{', ...' if count > LINES_SHOWN else ''}"
            for reason, count in self.skipped.most_common()
        ]
