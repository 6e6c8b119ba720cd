"""Changes jobs in Slurm, and records each change."""

import time
from collections import defaultdict
from collections.abc import Container, Iterable

from feature_store import slurm
from feature_store.journal import Journal
from feature_store.limits import SiteLimits
from feature_store.log_records import EventKind, LogRecord
from feature_store.slurm import SlurmError, SlurmTimeout
from job_submit.bulletins import Heartbeat, refreshed_limits
from job_submit.complaints import log
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.guardian.remedies import Remedy, restoration
from job_submit.state_dir import StateDir, read_published

JOBS_IN_COMMAND = 200


def record(journal: Journal, entry: LogRecord) -> None:
    """Helping a job never waits on the record of it."""
    try:
        journal.append(entry)
    except OSError as error:
        log.error("cannot write the journal (%s), so this goes unrecorded: %s", error.strerror, entry)


def apply_remedies(
    remedies: Iterable[tuple[QueuedJob, Remedy]],
    kind: EventKind,
    why: str,
    journal: Journal,
    until: float = float("inf"),
) -> tuple[int, list[str]]:
    """Returns how many jobs were changed, and what Slurm refused. Jobs that need the same go in one command."""
    groups: defaultdict[Remedy, list[QueuedJob]] = defaultdict(list)
    for job, remedy in remedies:
        if remedy:
            groups[remedy].append(job)
    batches = [
        (remedy, jobs[start : start + JOBS_IN_COMMAND])
        for remedy, jobs in groups.items()
        for start in range(0, len(jobs), JOBS_IN_COMMAND)
    ]
    done = 0
    refusals: list[str] = []
    for remedy, jobs in batches:
        if time.monotonic() > until:
            break
        try:
            slurm.update_job(",".join(job.job_id for job in jobs), **remedy.fields)
        except SlurmTimeout as error:
            # Smaller batches would each wait as long.
            return done, [*refusals, f"the remaining jobs: {error}"]
        except SlurmError as error:
            # One job that has just started or ended fails the whole command.
            if len(jobs) > 1:
                batches += [(remedy, jobs[: len(jobs) // 2]), (remedy, jobs[len(jobs) // 2 :])]
            else:
                refusals.append(f"job {jobs[0].job_id}: {error}")
            continue
        done += len(jobs)
        for job in jobs:
            record(journal, job.event(kind, f"{remedy}{why}", time.time()))
    return done, refusals


def best_known_limits(state: StateDir) -> SiteLimits | None:
    try:
        return refreshed_limits(state.limits, time.time())
    except SlurmError:
        return read_published(state.limits, SiteLimits)


def left_as_set(state: StateDir) -> Container[str]:
    heartbeat = read_published(state.heartbeat, Heartbeat)
    return frozenset(heartbeat.left_as_set if heartbeat else ())


def restore_all(state: StateDir, why: str, jobs: list[QueuedJob] | None = None) -> tuple[int, list[str]]:
    """Needs only Slurm. Returns how many jobs were restored, and what Slurm refused."""
    jobs = [job for job in (read_queue() if jobs is None else jobs) if job.waiting or job.active]
    limits, theirs, journal = best_known_limits(state), left_as_set(state), Journal(state.journal)
    remedies = [(job, restoration(job, limits, theirs)) for job in sorted(jobs, key=lambda job: job.waiting)]
    done, refusals = apply_remedies(remedies, EventKind.RESTORED, f", because {why}", journal)
    journal.close()
    return done, refusals
