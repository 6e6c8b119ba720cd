"""The harm done and the savings made by a set of limits. docs/replay.md defines the figures."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from feature_store.records import Run
from feature_store.units import HOUR
from job_submit.policy.outcomes import is_killed

GIB_HOUR = 1024 * HOUR


class Fitted(Struct, frozen=True, gc=False):
    """A run, and the limits that some rule gave it or would have."""

    run: Run
    memory_mib: float | None
    time_limit_s: int | None
    reason: str = ""
    kill_chance: float = 0
    # Its memory is a loan, so it is killed only if it is evicted from a full node.
    lent: bool = False
    evicted: bool = False

    @property
    def measured(self) -> bool:
        return bool(self.run.requested_memory_mib and (self.run.peak_memory_mib or self.run.out_of_memory))

    @property
    def memory_capped(self) -> bool:
        return (self.memory_mib or 0) < (self.run.requested_memory_mib or 0)

    @property
    def time_capped(self) -> bool:
        return (self.time_limit_s or 0) < (self.run.time_limit_s or 0)

    @property
    def killed(self) -> bool:
        return self.evicted if self.lent else is_killed(self.run, self.memory_mib)

    @property
    def extended(self) -> bool:
        return self.time_capped and self.run.elapsed_s > (self.time_limit_s or 0)

    @property
    def core_seconds(self) -> int:
        return self.run.cpus * self.run.elapsed_s

    @property
    def waste_as_requested(self) -> float:
        """In GiB-hours, like `waste`."""
        run = self.run
        return max(0, (run.requested_memory_mib or 0) - _need_mib(run)) * run.nodes * run.elapsed_s / GIB_HOUR

    @property
    def waste(self) -> float:
        run, limit = self.run, self.memory_mib or 0
        hours = run.nodes * run.elapsed_s / GIB_HOUR
        if self.killed:
            # The capped run is lost whole, and the job runs again as asked.
            return limit * hours + self.waste_as_requested
        if _need_mib(run) <= limit:
            return (limit - _need_mib(run)) * hours
        # It needed more than its limit. A borrower wastes nothing, and a raise that fell short is wasted.
        return max(0, limit - (run.requested_memory_mib or 0)) * hours


def _need_mib(run: Run) -> float:
    return run.killed_at_mib or run.peak_memory_mib or 0


class MemoryScore(Struct, frozen=True):
    jobs: int
    killed_jobs: int
    killed: float
    core_hours_lost: float
    waste_cut: float
    gib_hours_saved: float
    capped: float
    raised: float
    short_jobs: int
    short_jobs_saved: float


class TimeScore(Struct, frozen=True):
    jobs: int
    extended: float
    accuracy: float
    capped: float


def memory_score(jobs: Sequence[Fitted]) -> MemoryScore | None:
    measured = [job for job in jobs if job.measured]
    if not measured:
        return None
    killed = [job for job in measured if job.killed]
    # What a run that Slurm killed would have needed is unknown, so it cannot be counted as saved.
    short = [job for job in measured if (job.run.peak_memory_mib or 0) > (job.run.requested_memory_mib or 0)]
    before = sum(job.waste_as_requested for job in measured)
    saved = before - sum(job.waste for job in measured)
    return MemoryScore(
        jobs=len(measured),
        killed_jobs=len(killed),
        killed=len(killed) / len(measured),
        core_hours_lost=sum(job.core_seconds for job in killed) / max(1, sum(job.core_seconds for job in measured)),
        waste_cut=saved / before if before else 0,
        gib_hours_saved=saved,
        capped=fmean(job.memory_capped for job in measured),
        raised=fmean((job.memory_mib or 0) > (job.run.requested_memory_mib or 0) for job in measured),
        short_jobs=len(short),
        short_jobs_saved=fmean((job.memory_mib or 0) >= (job.run.peak_memory_mib or 0) for job in short)
        if short
        else 0,
    )


def time_score(jobs: Sequence[Fitted]) -> TimeScore | None:
    pairs = [
        (min(job.run.elapsed_s, asked), job.time_limit_s or asked) for job in jobs if (asked := job.run.time_limit_s)
    ]
    if not pairs:
        return None
    return TimeScore(
        jobs=len(pairs),
        extended=fmean(used > limit for used, limit in pairs),
        accuracy=fmean(min(pair) / max(pair) for pair in pairs),
        capped=sum(job.time_capped for job in jobs) / len(pairs),
    )


class Victim(Struct, frozen=True):
    user: str
    killed_jobs: int
    core_hours_lost: float


def victims(jobs: Sequence[Fitted]) -> list[Victim]:
    killed = [job for job in jobs if job.killed]
    lost: Counter[str] = Counter()
    for job in killed:
        lost[job.run.user] += job.core_seconds
    return [
        Victim(user, count, lost[user] / HOUR) for user, count in Counter(job.run.user for job in killed).most_common()
    ]
