"""Holds back what is known of a run until the run has ended, so that a walk through history cannot see the future."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Generic, TypeVar

from feature_store.records import Run

T = TypeVar("T")


class Unfinished(Generic[T]):
    def __init__(self) -> None:
        self._heap: list[tuple[int, int, T]] = []
        self._order = count()

    def add(self, end_time: int, item: T) -> None:
        heapq.heappush(self._heap, (end_time, next(self._order), item))

    def ended_before(self, now: float) -> Iterator[T]:
        while self._heap and self._heap[0][0] < now:
            yield heapq.heappop(self._heap)[2]


def as_submitted(runs: Iterable[Run], *learners: Callable[[Run], object]) -> Iterator[Run]:
    """Passes on runs that come in order of submission. Before each, the learners hear of those that have ended."""
    running: Unfinished[Run] = Unfinished()
    for run in runs:
        for ended in running.ended_before(run.submit_time):
            for learn in learners:
                learn(ended)
        yield run
        running.add(run.end_time, run)
