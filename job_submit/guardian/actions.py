"""Changes jobs in Slurm, and records each change."""

import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TypeVar

from feature_store.journal.records import EventKind, LogRecord
from feature_store.journal.segments import Journal
from feature_store.records import submission_id
from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmError, SlurmTimeout
from feature_store.slurm.limits import SiteLimits
from feature_store.slurm.limits_reader import read_site_limits
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.guardian.remedies import LONGEST_LEAD_S, Remedy, restoration
from job_submit.state.directory import StateDir, read_published
from job_submit.state.problem_log import log
from job_submit.state.status import LIMITS_REFRESH_S, Heartbeat

T = TypeVar("T")
# Slurm's rate limit allows 2 calls a second by default. A command must end well within its time-out even then.
CALLS_IN_COMMAND = 20
# Keeps a command's list of ids within the 128 KiB that Linux allows an argument.
TASKS_IN_CALL = 500
EQUALLY_URGENT_S = 10


class UpdateRefused(SlurmError):
    """Slurm left a job as it was, though the job has neither started nor ended."""

    def __init__(self, job_id: str, cause: SlurmError) -> None:
        super().__init__(f"job {job_id}: {cause}")
        self.job_id = job_id


def record(journal: Journal, entry: LogRecord) -> None:
    """Helping a job never waits on the record of it."""
    try:
        journal.append_with_no_space(entry)
    except OSError as error:
        log.error("cannot write the journal (%s), so this goes unrecorded: %s", error.strerror, entry)


def apply_remedies(
    remedies: Iterable[tuple[QueuedJob, Remedy]],
    kind: EventKind | None,
    why: str,
    journal: Journal,
    until: float = float("inf"),
) -> tuple[int, list[SlurmError]]:
    """Returns how many jobs were changed, and what Slurm refused. With no `kind`, the decision is the only record."""
    done, refusals = 0, list[SlurmError]()
    doubtful: list[tuple[QueuedJob, Remedy, SlurmError]] = []

    def note_done(job: QueuedJob, remedy: Remedy) -> None:
        nonlocal done
        done += 1
        if kind:
            record(journal, job.event(kind, f"{remedy}{why}", time.time()))

    for remedy, calls in _commands(remedies):
        if time.monotonic() > until:
            break
        try:
            slurm.update_job(",".join(map(_id_of, calls)), **remedy.fields)
        except SlurmError as error:
            doubtful += [(job, remedy, error) for job in chain(*calls)]
            if isinstance(error, SlurmTimeout):
                refusals.append(SlurmError(f"the remaining jobs: {error}"))
                break
        else:
            for job in chain(*calls):
                note_done(job, remedy)
    # scontrol fails if one job has just started or ended, but it still changes the others.
    current = _read_again([job for job, _, _ in doubtful]) if doubtful else {}
    for job, remedy, failure in doubtful:
        if job.job_id in current and remedy.shows_in(current[job.job_id]):
            note_done(job, remedy)
        elif type(failure) is SlurmError and job.job_id in current and current[job.job_id].state == job.state:
            refusals.append(UpdateRefused(job.job_id, failure))
        else:
            refusals.append(type(failure)(f"job {job.job_id}: {failure}"))
    return done, refusals


def _commands(remedies: Iterable[tuple[QueuedJob, Remedy]]) -> Iterator[tuple[Remedy, list[list[QueuedJob]]]]:
    """Most urgent first. Each id in a command costs a call to slurmctld, but tasks of one array can share an id."""
    groups: defaultdict[tuple[int, Remedy], defaultdict[str, list[QueuedJob]]] = defaultdict(lambda: defaultdict(list))
    for job, remedy in sorted((pair for pair in remedies if pair[1]), key=lambda pair: pair[0].left_s):
        urgency = int(min(job.left_s, LONGEST_LEAD_S) // EQUALLY_URGENT_S)
        groups[urgency, remedy][submission_id(job.job_id)].append(job)
    for (_, remedy), submissions in groups.items():
        calls = [call for tasks in submissions.values() for call in _pieces(tasks, TASKS_IN_CALL)]
        yield from ((remedy, some) for some in _pieces(calls, CALLS_IN_COMMAND))


def _pieces(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _id_of(jobs: list[QueuedJob]) -> str:
    if len(jobs) == 1:
        return jobs[0].job_id
    return f"{submission_id(jobs[0].job_id)}_[{','.join(job.job_id.partition('_')[2] for job in jobs)}]"


def _read_again(jobs: list[QueuedJob]) -> dict[str, QueuedJob]:
    with suppress(SlurmError):
        markers = {job.job_id: job.marker for job in jobs}
        return {job.job_id: job for job in read_queue(remembered=markers)}
    return {}


def best_known_limits(state: StateDir) -> SiteLimits | None:
    """Slurm is asked only if no background process is keeping them fresh."""
    limits, now = read_published(state.limits, SiteLimits), time.time()
    with suppress(SlurmError):
        return limits if limits and now - limits.taken_at < 2 * LIMITS_REFRESH_S else read_site_limits(now)
    return limits


def left_as_set(state: StateDir) -> Container[str]:
    heartbeat = read_published(state.heartbeat, Heartbeat)
    return frozenset(heartbeat.left_as_set if heartbeat else ())


def restore_all(state: StateDir, why: str, jobs: list[QueuedJob] | None = None) -> tuple[int, list[SlurmError]]:
    """Needs only Slurm. Returns how many jobs were restored, and what Slurm refused."""
    jobs = [job for job in (read_queue() if jobs is None else jobs) if job.waiting or job.active]
    limits, theirs, journal = best_known_limits(state), left_as_set(state), Journal(state.journal)
    remedies = [(job, restoration(job, limits, theirs)) for job in jobs]
    done, refusals = apply_remedies(remedies, EventKind.RESTORED, f", because {why}", journal)
    journal.close()
    return done, refusals
