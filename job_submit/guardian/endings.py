"""How a job ended, for its epilog. Until that is over, Slurm shows every ending as COMPLETING."""

import time
from collections.abc import Container
from contextlib import suppress

from feature_store.marker import Marker, token_time
from feature_store.records import submission_id
from feature_store.resource import MEMORY, TIME, Resource
from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmError, SlurmJobFinished
from feature_store.units import MINUTE
from job_submit.guardian.queue import QueuedJob
from job_submit.guardian.remedies import has_hard_cap, has_our_time_limit

# A scancel is lost for as long as the epilog waits.
ACCOUNTING_WAIT_S = 1
COMPLETING_WAIT_S = 10


def cap_reached(job: QueuedJob, theirs: Container[str] = ()) -> Resource | None:
    """The cap that the queue shows to have stopped the job."""
    if job.reason == "OutOfMemory" and has_hard_cap(job):
        return MEMORY
    # Slurm gives this reason also when an allocation runs out or a reservation ends.
    at_limit = job.reason == "TimeLimit" and job.used_s >= (job.minutes or 0) * MINUTE
    return TIME if at_limit and has_our_time_limit(job, theirs) else None


def is_requeued(job: QueuedJob) -> bool:
    """Only an update tells. This one changes nothing."""
    try:
        slurm.update_job(job.job_id, Requeue=int(job.can_requeue))
    except SlurmJobFinished:
        return False
    except SlurmError:
        # The site's own script sees an update only if the job has not finished.
        return True
    return True


def exited_with_0(job: QueuedJob) -> bool:
    """For a job that has ended with no reason given, which a cancelled one has too.

    Its script then either still runs or has died of Slurm's signal.
    """
    steps = slurm.run("squeue", "--noheader", "--steps", f"--jobs={job.job_id}", "-o", "%i").split()
    if any(step.endswith(".batch") for step in steps) or row_of(job, "exit_code")[0].strip("0:"):
        return False
    with suppress(SlurmError):
        return accounted_states(job.job_id, job.marker, ACCOUNTING_WAIT_S).get(job.job_id) != "CANCELLED"
    return True


def accounted_states(job_id: str, marker: Marker, timeout_s: float = slurm.TIMEOUT_S) -> dict[str, str]:
    """Of the latest run of a job, or of each task of an array."""
    text = slurm.run("sacct", "-nPXD", "-j", job_id, "-o", "JobID,Submit,State", timeout_s=timeout_s)
    runs = sorted((int(submitted), name, state) for name, submitted, state in (r.split("|") for r in text.splitlines()))
    # Slurm uses job ids again.
    since = token_time(marker.token) - MINUTE
    return {name: state.partition(" ")[0] for submitted, name, state in runs if submitted >= since}


def was_cancelled_with_others(job: QueuedJob) -> bool:
    """Slurm drops a scancel that comes between a job's end and its requeue. A wide one shows in the other jobs.

    That is so if one was cancelled since, and none is left of the job's array, its name or its owner.
    """
    for _ in range(COMPLETING_WAIT_S):
        # A cancelled job shows as COMPLETING until its node has cleared it.
        if "CANCELLED" in (states := _last_states_of_others(job)) or "COMPLETING" not in states:
            break
        time.sleep(1)
    return "CANCELLED" in states


def _last_states_of_others(job: QueuedJob) -> set[str]:
    """Of the jobs that have ended since this one, where they were the last of its array, its name or its owner."""
    rows = slurm.queue(["JobArrayID", "ArrayJobID", "Name", "State", "EndTime", "RestartCnt"], f"--user={job.user}")
    array, name = submission_id(job.job_id), next((row[2] for row in rows if row[0] == job.job_id), None)
    # Others may have failed at the same moment, and have been requeued too.
    others = [row for row in rows if row[0] != job.job_id and (row[5] == "0" or row[3] == "CANCELLED")]
    # Times are whole seconds, and a scancel from before the job's submission was not meant for it.
    since = max(job.end_time, token_time(job.marker.token) + 1)
    return {
        state
        for group in ([row for row in others if row[1] == array], [row for row in others if row[2] == name], others)
        if not any(state in ("PENDING", "RUNNING", "SUSPENDED") for *_, state, _, _ in group)
        for *_, state, end, _ in group
        if end.isdigit() and int(end) >= since
    }


def row_of(job: QueuedJob, *fields: str) -> list[str]:
    rows = slurm.queue(["JobArrayID", *fields], f"--jobs={job.job_id}")
    return next((row[1:] for row in rows if row[0] == job.job_id), [""] * len(fields))
