"""What a capped job is owed. Pure functions of the queue, so that every actor comes to the same figures."""

from collections.abc import Container
from math import floor

from msgspec import Struct
from msgspec.structs import replace

from feature_store.marker import FREQUENCY_NOTE, token_time
from feature_store.slurm.limits import SiteLimits
from feature_store.units import MINUTE, format_mib, format_seconds
from job_submit.guardian.queue import QueuedJob

LONGEST_LEAD_S = 10 * MINUTE
# Slurm refuses a longer Comment, and with it the rest of the update.
MOST_COMMENT_BYTES = 1023


class Remedy(Struct, frozen=True, gc=False):
    minutes: int | None = None
    memory_mib: int | None = None
    per_cpu: bool = False
    # 0 takes our time_min away.
    min_minutes: int | None = None
    # The job's Comment, with the note that takes its lower frequency back.
    comment: str | None = None
    # With a late size in its marker.
    admin_comment: str | None = None

    def __bool__(self) -> bool:
        return bool(self.fields)

    @property
    def fields(self) -> dict[str, int | str]:
        values = {
            "TimeLimit": self.minutes,
            "MinMemoryCPU" if self.per_cpu else "MinMemoryNode": self.memory_mib,
            "TimeMin": self.min_minutes,
            "Comment": self.comment,
            "AdminComment": self.admin_comment,
        }
        return {name: value for name, value in values.items() if value is not None}

    def shows_in(self, job: QueuedJob) -> bool:
        has_limits = self.minutes in (None, job.minutes) and self.memory_mib in (None, job.memory_mib)
        return has_limits and self.min_minutes in (None, job.min_minutes) and self.comment in (None, job.comment)

    def __str__(self) -> str:
        parts = [f"time limit {format_seconds(self.minutes * MINUTE)}"] if self.minutes else []
        if self.memory_mib is not None:
            parts.append(f"memory {format_mib(self.memory_mib)}{' per CPU' if self.per_cpu else ''}")
        parts += ["no planned time"] * (self.min_minutes is not None)
        return ", ".join(parts + ["no lower CPU frequency"] * bool(self.comment))


def with_note(comment: str, note: str) -> str:
    if comment in ("", "(null)"):
        return note
    own = comment.encode()[: MOST_COMMENT_BYTES - len(f" ({note})")].decode(errors="ignore")
    return f"{own} ({note})"


def next_step(minutes: int) -> int:
    """Small steps disturb backfill least. They are unround, so that a person's figure seldom looks like one."""
    return minutes + minutes // 2 + 6


def has_our_time_limit(job: QueuedJob, left_as_set: Container[str] = ()) -> bool:
    """Whether the limit is still the cap or one of its steps. An Operator cannot note a step in AdminComment."""
    cap = job.marker.time_cap
    if not cap or job.minutes is None or job.minutes >= cap.requested or job.job_id in left_as_set:
        return False
    minutes = cap.applied
    while minutes < job.minutes and (job.restarts or not job.waiting):
        minutes = next_step(minutes)
    return minutes == job.minutes


def has_our_memory_limit(job: QueuedJob) -> bool:
    cap = job.marker.memory_cap
    return cap is not None and job.memory_mib == cap.applied


def has_hard_cap(job: QueuedJob) -> bool:
    return has_our_memory_limit(job) and not job.marker.lent


def has_our_raise(job: QueuedJob) -> bool:
    change = job.marker.minutes
    return change is not None and job.minutes == change.applied > change.requested


def has_our_plan(job: QueuedJob) -> bool:
    plan = job.marker.planned_minutes
    return plan is not None and job.min_minutes == plan.applied


def has_our_frequency(job: QueuedJob) -> bool:
    return job.marker.frequency is not None and FREQUENCY_NOTE not in job.comment


def without_frequency(job: QueuedJob) -> Remedy:
    """Only a job that has yet to start can lose it."""
    if job.active or not has_our_frequency(job):
        return Remedy()
    return Remedy(comment=with_note(job.comment, FREQUENCY_NOTE))


def time_for_frequency(job: QueuedJob, limits: SiteLimits | None, left_as_set: Container[str] = ()) -> Remedy:
    """Enough for a running job to do all that it could have done within its own limit at the top frequency."""
    lower = job.marker.frequency
    if not (lower and job.active and has_our_frequency(job)):
        return Remedy()
    if job.minutes != lower.own_minutes and not has_our_time_limit(job, left_as_set):
        return Remedy()
    minutes = floor(min(lower.longest_minutes, job.allowance(limits).max_time_s / MINUTE))
    return Remedy(minutes if minutes > (job.minutes or 0) else None)


def without_plan(job: QueuedJob) -> Remedy:
    return Remedy(min_minutes=0 if has_our_plan(job) and not job.active else None)


def uncut_limit(job: QueuedJob, limits: SiteLimits | None) -> Remedy:
    """Without time_min_as_soft_limit, backfill starts a job with any limit down to its time_min."""
    plan = job.marker.planned_minutes
    return Remedy(_longer(job, limits, plan.requested) if plan and has_our_plan(job) and job.active else None)


def extension_lead_s(limit_s: int, interval_s: int) -> float:
    return max(min(MINUTE, limit_s / 2), 3 * interval_s, min(limit_s / 20, LONGEST_LEAD_S))


def needs_extension(job: QueuedJob, interval_s: int) -> bool:
    return job.active and job.left_s <= extension_lead_s((job.minutes or 0) * MINUTE, interval_s)


def extension(job: QueuedJob, limits: SiteLimits | None) -> Remedy:
    return Remedy(_longer(job, limits, next_step(job.minutes or 0)))


def restoration(job: QueuedJob, limits: SiteLimits | None, left_as_set: Container[str] = ()) -> Remedy:
    """What Slurm allows of the original request. A running job keeps its memory and its frequency."""
    minutes = _longer(job, limits, float("inf")) if has_our_time_limit(job, left_as_set) else None
    minutes = time_for_frequency(job, limits, left_as_set).minutes or minutes
    memory_mib, cap = None, job.marker.memory_cap
    if cap and has_our_memory_limit(job) and not job.active:
        allowed = floor(min(cap.requested, job.allowance(limits).max_mib(job.marker.per_cpu)))
        memory_mib = allowed if allowed > cap.applied or not cap.requested else None
    return Remedy(
        minutes, memory_mib, job.marker.per_cpu, without_plan(job).min_minutes, without_frequency(job).comment
    )


def without_caps(job: QueuedJob, limits: SiteLimits | None, left_as_set: Container[str] = ()) -> Remedy:
    """A restoration that leaves a loan, since that can cost the job nothing."""
    remedy = restoration(job, limits, left_as_set)
    return replace(remedy, memory_mib=None) if job.marker.lent else remedy


def whole_raise(job: QueuedJob) -> Remedy:
    """The hook gives a raise the owner's limit as its time_min, for want of seeing a deadline. Backfill goes by it."""
    change = job.marker.minutes
    is_needless = change and job.waiting and not job.deadline and job.min_minutes == change.requested
    return Remedy(min_minutes=0 if is_needless and has_our_raise(job) else None)


def for_deadline(job: QueuedJob, limits: SiteLimits | None, left_as_set: Container[str], now: float) -> Remedy:
    """A waiting job gets its request back, since a rerun may come too late. A running job ends by its deadline."""
    remedy, change = restoration(job, limits, left_as_set), job.marker.minutes or job.marker.planned_minutes
    is_planned = change and has_our_plan(job) and job.minutes == change.requested
    if not (change and job.deadline and (is_planned or has_our_raise(job) or has_our_time_limit(job, left_as_set))):
        return remedy
    if job.active:
        minutes = min(remedy.minutes or job.minutes or 0, max(1, floor((job.deadline - now + job.used_s) / MINUTE)))
        return Remedy(minutes if minutes != job.minutes else None)
    if has_our_raise(job):
        remedy = replace(remedy, minutes=change.requested)
    # Such a request is the partition's MaxTime, for a job that named no time. Slurm would fit that to the deadline.
    if token_time(job.marker.token) + change.requested * MINUTE > job.deadline:
        remedy = replace(remedy, min_minutes=None if job.min_minutes == 1 else 1)
    return remedy


def _longer(job: QueuedJob, limits: SiteLimits | None, wanted: float) -> int | None:
    change = job.marker.time_cap or job.marker.planned_minutes
    minutes = floor(min(wanted, change.requested if change else 0, job.allowance(limits).max_time_s / MINUTE))
    return minutes if minutes > (job.minutes or 0) else None
