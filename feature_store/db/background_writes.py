"""Lets one batch be prepared while the database takes the one before."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def write_in_background(batches: Iterable[T], write: Callable[[T], R]) -> Iterator[R]:
    """Each batch's result, in order. All are written by one other thread."""
    with ThreadPoolExecutor(1) as writer:
        writing: Future[R] | None = None
        for batch in batches:
            if writing:
                yield writing.result()
            writing = writer.submit(write, batch)
        if writing:
            yield writing.result()
