"""What is known of each family since its features were last stored: caps in flight, harm, and fresh attempts."""

from collections import Counter

from msgspec import Struct

from feature_store.features import FAILURES_TO_BLAME_CAPS
from feature_store.records import Submission
from feature_store.units import DAY
from trainer.forecast import RETRY_WITHIN_S, Forecast

ATTEMPTS_KEPT = 50_000
RETRY_GROWTH = 1.1
# A family keeps a trait from its command line until it has run for this long without it. Idle time proves nothing.
TRAIT_LASTS_S = 14 * DAY


class Standing(Struct, frozen=True, gc=False):
    memory_caps_in_flight: int = 0
    time_caps_in_flight: int = 0
    backed_off: bool = False
    # An attempt with this name asked for less, and accounting has not shown how it ended. A workflow manager
    # resubmits a killed task at once, long before the next ingest.
    outgrows_memory: bool = False
    outgrows_time: bool = False


class FailureWatch:
    """Notices when a family's capped jobs fail one after another, as when a program sizes itself from the cap."""

    def __init__(self) -> None:
        self._streaks: Counter[int] = Counter()

    def blames_caps(self, family: int, failed: bool) -> bool:
        self._streaks[family] += 1
        blamed = failed and self._streaks[family] >= FAILURES_TO_BLAME_CAPS
        if blamed or not failed:
            del self._streaks[family]
        return blamed


class Ledger:
    def __init__(self) -> None:
        self.memory_caps: Counter[int] = Counter()
        self.time_caps: Counter[int] = Counter()
        self.backed_off_until: dict[int, float] = {}
        # Two generations, because an OrderedDict of this size now and then takes 10 ms to rebuild itself.
        self._attempts: dict[int, tuple[float, float, int]] = {}
        self._older_attempts = self._attempts.copy()

    def standing(self, job: Submission, expected: Forecast, now: float) -> Standing:
        more_memory = more_time = False
        if attempt := self._attempts.get(expected.name_key) or self._older_attempts.get(expected.name_key):
            submitted, memory_mib, time_limit_s = attempt
            if now - submitted < RETRY_WITHIN_S and not expected.name_idle_s <= now - submitted:
                more_memory = (job.memory_mib or 0) > RETRY_GROWTH * memory_mib > 0
                more_time = (job.time_limit_s or 0) > RETRY_GROWTH * time_limit_s > 0
        family = job.family
        backed_off = now < self.backed_off_until.get(family, 0)
        return Standing(
            self.memory_caps.get(family, 0), self.time_caps.get(family, 0), backed_off, more_memory, more_time
        )

    def note_attempt(self, job: Submission, expected: Forecast, now: float) -> None:
        # With no name, nothing says that two jobs are the same work.
        if job.name:
            self._attempts[expected.name_key] = (now, job.memory_mib or 0, job.time_limit_s or 0)
            if len(self._attempts) >= ATTEMPTS_KEPT:
                self._older_attempts, self._attempts = self._attempts, {}

    def count_caps(self, family: int, memory_caps: int, time_caps: int) -> None:
        """Negative counts take caps out of flight."""
        for counter, change in ((self.memory_caps, memory_caps), (self.time_caps, time_caps)):
            if change:
                counter[family] += change
                if counter[family] <= 0:
                    del counter[family]
