"""The simple rules that other tools use, played on the same jobs for comparison."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from math import ceil, log
from statistics import fmean
from typing import NamedTuple, Protocol

from msgspec import Struct

from feature_store.features.unfinished import Unfinished
from feature_store.readers.parquet import PackedTable
from feature_store.records import Run
from feature_store.units import DAY, MINUTE
from job_submit.config.settings import JobSettings
from job_submit.replay.scores import Fitted, pack_limits
from job_submit.replay.workers import Advance


class Estimator(Protocol):
    """Learns one resource for one group of jobs."""

    def learn(self, use: float, now: int, killed_at: float | None) -> None: ...

    def estimate(self, now: int) -> float | None: ...


class Latest(Struct, gc=False):
    """Small, since a history can have one for each of millions of names."""

    count: int
    least: int
    combine: Callable[[Sequence[float]], float]
    uses: tuple[float, ...] = ()

    def learn(self, use: float, now: int, killed_at: float | None) -> None:
        self.uses = (*self.uses, use)[-self.count :]

    def estimate(self, now: int) -> float | None:
        return self.combine(self.uses) if len(self.uses) >= self.least else None


class FortnightMax:
    """KRR: 1.15 times the largest use in 14 days, given five runs."""

    def __init__(self) -> None:
        self._ends: deque[int] = deque(maxlen=5)
        self._falling: deque[tuple[int, float]] = deque()

    def learn(self, use: float, now: int, killed_at: float | None) -> None:
        self._ends.append(now)
        while self._falling and self._falling[-1][1] <= use:
            self._falling.pop()
        self._falling.append((now, use))

    def estimate(self, now: int) -> float | None:
        if len(self._ends) < 5 or self._ends[0] <= now - 14 * DAY:
            return None
        while self._falling[0][0] <= now - 14 * DAY:
            self._falling.popleft()
        return 1.15 * self._falling[0][1]


class DecayedPercentile:
    """Kubernetes VPA: 1.15 times the 90th percentile of a histogram with 5% buckets and a half-life of a day."""

    def __init__(self) -> None:
        self._weights: defaultdict[int, float] = defaultdict(float)
        self._origin = 0

    def learn(self, use: float, now: int, killed_at: float | None) -> None:
        if now - self._origin > 30 * DAY:
            for bucket in self._weights:
                self._weights[bucket] *= 2 ** ((self._origin - now) / DAY)
            self._origin = now
        # After a kill, VPA also records a fifth more than the limit, and at least 100 MiB more.
        for sample in (use, max(1.2 * killed_at, killed_at + 100)) if killed_at else (use,):
            self._weights[ceil(log(sample, 1.05))] += 2 ** ((now - self._origin) / DAY)

    def estimate(self, now: int) -> float | None:
        remaining = 0.9 * sum(self._weights.values())
        for bucket in sorted(self._weights):
            remaining -= self._weights[bucket]
            if remaining <= 0:
                return 1.15 * 1.05**bucket
        return None


class SimpleRule(NamedTuple):
    group: Callable[[Run], Hashable]
    estimator: Callable[[], Estimator]
    sets_time: bool


SIMPLE_RULES = {
    "last_two": SimpleRule(lambda run: run.user, partial(Latest, 2, 2, fmean), sets_time=True),
    "krr_14_day_max": SimpleRule(lambda run: run.family, FortnightMax, sets_time=False),
    "vpa_decayed_p90": SimpleRule(lambda run: run.family, DecayedPercentile, sets_time=False),
    "similar_jobs": SimpleRule(
        lambda run: hash((run.user, run.name, run.time_limit_s, run.cpus)),
        partial(Latest, 5, 1, lambda uses: 1.15 * max(uses)),
        sets_time=True,
    ),
}


def limits_under(rule: SimpleRule, runs: Sequence[Run], settings: JobSettings, advance: Advance) -> PackedTable:
    limits = pack_limits(play(rule, runs, settings))
    advance(len(runs))
    return limits


def play(rule: SimpleRule, runs: Iterable[Run], settings: JobSettings) -> Iterator[Fitted]:
    """Like slurmfit, a rule sees only runs that have ended, and keeps to the floors. It never raises."""
    floor_s = settings.time.floor_s(planned=settings.time.soft)
    memory: defaultdict[Hashable, Estimator] = defaultdict(rule.estimator)
    time: defaultdict[Hashable, Estimator] = defaultdict(rule.estimator)
    running: Unfinished[Fitted] = Unfinished()
    for run in runs:
        for done in running.ended_before(run.submit_time):
            group, end_time = rule.group(done.run), done.run.end_time
            if peak_mib := done.run.killed_at_mib or done.run.peak_memory_mib:
                memory[group].learn(peak_mib, end_time, done.memory_mib if done.killed else None)
            if rule.sets_time:
                time[group].learn(done.run.elapsed_s, end_time, None)
        group, memory_mib, time_limit_s = rule.group(run), run.requested_memory_mib, run.time_limit_s
        if memory_mib and group in memory and (estimate := memory[group].estimate(run.submit_time)):
            memory_mib = min(memory_mib, max(settings.memory.floor, estimate))
        if time_limit_s and group in time and (estimate := time[group].estimate(run.submit_time)):
            time_limit_s = min(time_limit_s, max(floor_s, ceil(estimate / MINUTE) * MINUTE))
        running.add(run.end_time, job := Fitted(run, memory_mib, time_limit_s))
        yield job
