"""Recent submissions by name. A workflow manager resubmits a killed task at once, long before the next ingest."""

from feature_store.request import Request
from trainer.model.forecast import RETRY_WITHIN_S, Forecast

ATTEMPTS_KEPT = 50_000
RETRY_GROWTH = 1.1


class Attempts:
    def __init__(self) -> None:
        # Two generations, because an OrderedDict of this size now and then takes 10 ms to rebuild itself.
        self._newer: dict[int, tuple[float, float, int]] = {}
        self._older = self._newer.copy()

    def outgrown(self, job: Request, expected: Forecast, now: float) -> tuple[bool, bool]:
        """For each resource, whether an attempt with this name asked for less, and accounting has not shown its end."""
        attempt = self._newer.get(key := _key_of(job)) or self._older.get(key)
        if not attempt or now - attempt[0] >= RETRY_WITHIN_S or expected.name_ended_at >= attempt[0]:
            return False, False
        _, memory_mib, time_limit_s = attempt
        return (job.memory_mib or 0) > RETRY_GROWTH * memory_mib > 0, (
            job.time_limit_s or 0
        ) > RETRY_GROWTH * time_limit_s > 0

    def add(self, job: Request, now: float) -> None:
        # With no name, nothing says that two jobs are the same work.
        if job.name:
            self._newer[_key_of(job)] = (now, job.memory_mib or 0, job.time_limit_s or 0)
            if len(self._newer) >= ATTEMPTS_KEPT:
                self._older, self._newer = self._newer, {}


def _key_of(job: Request) -> int:
    return hash((job.family, job.name))
