"""Holds back what is known of a run until the run has ended, so that a walk through history cannot see the future."""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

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
