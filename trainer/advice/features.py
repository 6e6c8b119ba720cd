"""The features for advice on CPU use and failure. They come from runs that ended before the job was submitted.

A stored model names its features, so a function that has been released keeps its name and its meaning.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from math import log1p, nan
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feature_store.records import Run
from feature_store.request import Request
from feature_store.units import DAY

USER_RUNS, FAMILY_RUNS, CLUSTER_RUNS, GROUP_RUNS = 64, 32, 32, 8
# By feature, a value for each job.
Table = dict[str, NDArray[Any]]


class Situation(NamedTuple):
    job: Request
    now: float
    # Each newest first.
    family: Sequence[Run]
    user: Sequence[Run]
    cluster: Sequence[Run]


def cpu_share(run: Run) -> float | None:
    """The share of its CPUs that the run kept busy."""
    return min(1, run.cpu_time_s / run.elapsed_s / run.cpus) if run.cpu_time_s and run.elapsed_s else None


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else nan


def share_of_time_limit_used(at: Situation) -> float:
    return _mean([min(1, run.elapsed_s / run.time_limit_s) for run in at.user if run.time_limit_s])


def share_aborted(at: Situation) -> float:
    return _mean([run.state != "COMPLETED" for run in at.user])


def mean_cpus(at: Situation) -> float:
    return _mean([run.cpus for run in at.user])


def mean_duration(at: Situation) -> float:
    return _mean([run.elapsed_s for run in at.user])


def mean_time_limit(at: Situation) -> float:
    return _mean([run.time_limit_s for run in at.user if run.time_limit_s])


def wait_over_time_limit(at: Situation) -> float:
    return _mean([(run.start_time - run.submit_time) / run.time_limit_s for run in at.user if run.time_limit_s])


def congestion(at: Situation) -> float:
    return _mean([log1p(max(0, run.start_time - run.submit_time)) for run in at.cluster])


def cpus(at: Situation) -> float:
    return at.job.cpus


def memory(at: Situation) -> float:
    return at.job.memory_mib or nan


def memory_per_cpu(at: Situation) -> float:
    return memory(at) * at.job.nodes / at.job.cpus


def time_limit(at: Situation) -> float:
    return at.job.time_limit_s or nan


def time_of_day(at: Situation) -> float:
    return at.now % DAY


class RecentRuns:
    """One group of similar runs. Each public method is a feature."""

    def __init__(self, runs: Sequence[Run], at: Situation) -> None:
        self._count, self._runs, self._now = len(runs), runs[:GROUP_RUNS], at.now
        timed = [(run, share) for run in self._runs if (share := cpu_share(run))]
        self._shares, self._durations = [share for _, share in timed] or [nan], [run.elapsed_s for run, _ in timed]
        # As shares of this job's CPUs. A program that cannot use more keeps as many busy, whatever it is given.
        self._busy = [min(1, share * run.cpus / at.job.cpus) for run, share in timed] or [nan]

    def runs(self) -> float:
        return self._count

    def last_cpu_share(self) -> float:
        return self._shares[0]

    def median_cpu_share(self) -> float:
        return median(self._shares)

    def last_cpus_busy(self) -> float:
        return self._busy[0]

    def median_cpus_busy(self) -> float:
        return median(self._busy)

    def fewest_cpus_busy(self) -> float:
        return min(self._busy)

    def most_cpus_busy(self) -> float:
        return max(self._busy)

    def longest_runs_cpus_busy(self) -> float:
        return max(zip(self._durations, self._busy, strict=False), default=(0, nan))[1]

    def range_of_cpus(self) -> float:
        return max(self._busy) - min(self._busy)

    def last_failed(self) -> float:
        return self._runs[0].failed if self._runs else nan

    def share_failed(self) -> float:
        return _mean([run.failed for run in self._runs])

    def idle_time(self) -> float:
        return self._now - self._runs[0].end_time if self._runs else nan

    def last_duration(self) -> float:
        return self._runs[0].elapsed_s if self._runs else nan


OF_USER = [
    share_of_time_limit_used,
    share_aborted,
    mean_cpus,
    mean_duration,
    mean_time_limit,
    wait_over_time_limit,
    congestion,
]
_OF_JOB = [*OF_USER, cpus, memory, memory_per_cpu, time_limit, time_of_day]
_OF_GROUP = [method for name, method in vars(RecentRuns).items() if not name.startswith("_")]


def features_of(at: Situation) -> dict[str, float]:
    job = at.job

    def same_request(runs: Sequence[Run]) -> list[Run]:
        request = (job.cpus, job.memory_mib, job.time_limit_s)
        return [run for run in runs if (run.requested_cpus, run.requested_memory_mib, run.time_limit_s) == request]

    groups = {
        "user": at.user,
        "family": at.family,
        "name": [run for run in at.family if run.name == job.name],
        "family_and_request": same_request(at.family),
        "cpus": [run for run in at.user if run.requested_cpus == job.cpus],
        "request": same_request(at.user),
        "family_and_cpus": [run for run in at.family if run.requested_cpus == job.cpus],
    }
    values = {function.__name__: function(at) for function in _OF_JOB}
    for group, runs in groups.items():
        recent = RecentRuns(runs, at)
        values |= {f"{method.__name__}.{group}": method(recent) for method in _OF_GROUP}
    return values


def feature_table(situations: Iterable[Situation]) -> Table:
    rows, values = [], {}
    for values in map(features_of, situations):
        rows.append(np.array(list(values.values()), np.float32))
    return dict(zip(values, np.array(rows).T, strict=True))


class LatestRuns:
    """Is told of runs in the order in which they ended."""

    def __init__(self) -> None:
        self._by_user: defaultdict[str, deque[Run]] = defaultdict(lambda: deque(maxlen=USER_RUNS))
        self._by_family: defaultdict[int, deque[Run]] = defaultdict(lambda: deque(maxlen=FAMILY_RUNS))
        self._all: deque[Run] = deque(maxlen=CLUSTER_RUNS)

    def add(self, run: Run) -> None:
        for runs in (self._by_user[run.user], self._by_family[run.family], self._all):
            runs.appendleft(run)

    def situation(self, job: Request, now: float) -> Situation:
        family, user = list(self._by_family[job.family]), list(self._by_user[job.user])
        return Situation(job=job, now=now, family=family, user=user, cluster=list(self._all))
