"""Keeps a lasting fault from filling a daemon's log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from feature_store.errors import SlurmfitError

log = logging.getLogger("slurmfit")


def log_to_stderr() -> None:
    logging.basicConfig(stream=sys.stderr, format="slurmfit: %(message)s", level=logging.WARNING)
    log.setLevel(logging.INFO)


class ProblemLog:
    """Logs a problem when it starts or changes, and when it ends."""

    def __init__(self) -> None:
        self.current: dict[str, str] = {}

    def report(self, topic: str, problem: str) -> None:
        if self.current.get(topic) != problem:
            self.current[topic] = problem
            log.error("%s", problem)

    def clear(self, topic: str) -> None:
        if self.current.pop(topic, None):
            log.info("%s: back to normal", topic)

    @contextmanager
    def catching(self, topic: str) -> Iterator[None]:
        """No fault in the block ends the daemon."""
        try:
            yield
        except SlurmfitError as error:
            self.report(topic, str(error))
        except Exception as error:
            self.report(topic, f"{topic}: {type(error).__name__}: {error}".splitlines()[0])
        else:
            self.clear(topic)
