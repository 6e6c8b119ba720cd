"""A user's habits, as features for advice on CPU use and failure. They come from runs that ended before the job."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from math import log1p, nan
from statistics import median

from feature_store.ending import Unfinished
from feature_store.records import Run, Submission
from feature_store.units import DAY

USER_RUNS, FAMILY_RUNS, CLUSTER_RUNS, SIMILAR_RUNS = 64, 32, 32, 8

USER_HABITS = (
    "share of the time limit used",
    "share of jobs aborted",
    "mean CPUs",
    "mean duration",
    "mean time limit",
    "wait over time limit",
    "congestion",
)
_GROUPS = ("user", "family", "name", "family and request", "CPUs", "request", "family and CPUs")
_OF_GROUP = (
    "runs",
    "last CPU share",
    "median CPU share",
    "last CPUs busy",
    "median CPUs busy",
    "fewest CPUs busy",
    "most CPUs busy",
    "CPUs busy in the longest run",
    "range of CPUs",
    "last failed",
    "share failed",
    "idle time",
    "last duration",
)
HABIT_NAMES = (
    *USER_HABITS,
    "CPUs",
    "memory",
    "memory per CPU",
    "time limit",
    "hour",
    *(f"{what} ({group})" for group in _GROUPS for what in _OF_GROUP),
)


def cpu_share(run: Run) -> float | None:
    """The share of its CPUs that the run kept busy."""
    return min(1, run.cpu_time_s / run.elapsed_s / run.cpus) if run.cpu_time_s and run.elapsed_s else None


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else nan


def habits_of(
    job: Submission, family: Sequence[Run], own: Sequence[Run], everyone: Sequence[Run], now: float
) -> list[float]:
    """One value for each of HABIT_NAMES. The runs of the family, user and cluster come newest first."""
    limited = [(run, run.time_limit_s) for run in own if run.time_limit_s]
    values = [
        _mean([min(1, run.elapsed_s / limit) for run, limit in limited]),
        _mean([run.state != "COMPLETED" for run in own]),
        _mean([run.cpus for run in own]),
        _mean([run.elapsed_s for run in own]),
        _mean([limit for _, limit in limited]),
        _mean([(run.start_time - run.submit_time) / limit for run, limit in limited]),
        _mean([log1p(max(0, run.start_time - run.submit_time)) for run in everyone]),
        job.cpus,
        job.memory_mib or nan,
        (job.memory_mib or nan) * job.nodes / job.cpus,
        job.time_limit_s or nan,
        now % DAY,
    ]
    request = (job.cpus, job.memory_mib, job.time_limit_s)

    def same_request(runs: Sequence[Run]) -> list[Run]:
        return [run for run in runs if (run.requested_cpus, run.requested_memory_mib, run.time_limit_s) == request]

    for group in (
        own,
        family,
        [run for run in family if run.name == job.name],
        same_request(family),
        [run for run in own if run.requested_cpus == job.cpus],
        same_request(own),
        [run for run in family if run.requested_cpus == job.cpus],
    ):
        latest = group[:SIMILAR_RUNS]
        shares = [share for run in latest if (share := cpu_share(run)) is not None] or [nan]
        # A program that cannot use more CPUs keeps as many busy, whatever it is given.
        timed = [(run.elapsed_s, min(1, share * run.cpus / job.cpus)) for run in latest if (share := cpu_share(run))]
        busy = [share for _, share in timed] or [nan]
        values += [len(group), shares[0], median(shares), busy[0], median(busy), min(busy), max(busy)]
        values += [max(timed)[1] if timed else nan, max(busy) - min(busy)]
        if latest:
            values += [
                latest[0].failed,
                _mean([run.failed for run in latest]),
                now - latest[0].end_time,
                latest[0].elapsed_s,
            ]
        else:
            values += [nan] * 4
    return values


def with_habits(runs: Iterable[Run], ending_from: int = 0) -> Iterator[tuple[Run, list[float]]]:
    """`runs` come in order of submission. Those that ended earlier than `ending_from` serve only as history."""
    by_user: defaultdict[str, deque[Run]] = defaultdict(lambda: deque(maxlen=USER_RUNS))
    by_family: defaultdict[int, deque[Run]] = defaultdict(lambda: deque(maxlen=FAMILY_RUNS))
    everyone: deque[Run] = deque(maxlen=CLUSTER_RUNS)
    running: Unfinished[Run] = Unfinished()
    for run in runs:
        for ended in running.ended_before(run.submit_time):
            by_user[ended.user].appendleft(ended)
            by_family[ended.family].appendleft(ended)
            everyone.appendleft(ended)
        if run.end_time >= ending_from:
            yield (
                run,
                habits_of(
                    run.submission, list(by_family[run.family]), list(by_user[run.user]), everyone, run.submit_time
                ),
            )
        running.add(run.end_time, run)
