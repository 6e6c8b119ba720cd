"""Reads a long text export on several processors, with the result that one would give."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from feature_store.errors import SlurmfitError
from feature_store.processes import process_pool
from feature_store.readers.accounting import to_runs
from feature_store.readers.counts import ReadCounts
from feature_store.readers.layout import Layout, Line
from feature_store.readers.rows import read_rows
from feature_store.readers.sacct_text import read_jobs, starts_a_job
from feature_store.records import Run

CHUNK_CHARACTERS, CHUNKS_AHEAD = 2**21, 8
# The store takes runs no faster than this many can read them.
MOST_WORKERS = 3


class _Chunk(NamedTuple):
    first_number: int
    texts: list[str]

    def lines(self) -> Iterator[Line]:
        return enumerate(self.texts, self.first_number)


class _Cutter:
    """Cuts lines into chunks between two jobs. What is left, at the end or with no place to cut, stays in `rest`."""

    def __init__(self, layout: Layout, lines: Iterator[Line]) -> None:
        self._layout, self._lines = layout, lines
        self._held: list[Line] = []

    def cut(self) -> _Chunk | None:
        held, size = self._held, 0
        for line in self._lines:
            if size > CHUNK_CHARACTERS and starts_a_job(self._layout, held[-1][1], line[1]):
                self._held = [line]
                return _Chunk(held[0][0], [text for _, text in held])
            held.append(line)
            size += len(line[1])
            if size > 16 * CHUNK_CHARACTERS:
                break
        return None

    def rest(self) -> Iterator[Line]:
        return chain(self._held, self._lines)


def read_in_chunks(layout: Layout, lines: Iterator[Line], counts: ReadCounts, sample_interval_s: int) -> Iterator[Run]:
    cutter, workers = _Cutter(layout, lines), min(MOST_WORKERS, len(os.sched_getaffinity(0)))
    chunks = iter(cutter.cut, None)
    # Read but not yet yielded. A short export is not worth starting workers for.
    unread = deque(islice(chunks, CHUNKS_AHEAD))
    if len(unread) == CHUNKS_AHEAD and workers > 1:
        # If a worker is killed, this process reads the rest.
        with suppress(BrokenExecutor), process_pool(workers) as pool:
            read = partial(_read_chunk, layout, sample_interval_s)
            reading = deque(pool.submit(read, chunk) for chunk in unread)
            while reading and (result := reading.popleft().result()):
                unread.popleft()
                counts.include(result[1])
                yield from result[0]
                if chunk := next(chunks, None):
                    unread.append(chunk)
                    reading.append(pool.submit(read, chunk))
    rest = chain(*(chunk.lines() for chunk in unread), cutter.rest())
    yield from to_runs(read_jobs(layout, read_rows(layout, rest), counts), counts, sample_interval_s)


def _read_chunk(layout: Layout, sample_interval_s: int, chunk: _Chunk) -> tuple[list[Run], ReadCounts] | None:
    """None if it cannot be read by itself: it has an error, or a header that bears on later chunks."""
    counts = ReadCounts()
    with suppress(SlurmfitError):
        runs = list(to_runs(read_jobs(layout, read_rows(layout, chunk.lines()), counts), counts, sample_interval_s))
        return None if counts.new_headers else (runs, counts)
    return None
