"""Reruns a job that a cap killed, with its original request.

slurmfit-epilog runs this module as SlurmUser, while the job's dependents still wait. It reads no configuration
and no store, so that neither can stand in a rescue's way.
"""

import os
import sys
import time
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from feature_store import slurm
from feature_store.journal import Journal
from feature_store.limits import SiteLimits
from feature_store.log_records import EventKind
from feature_store.slurm import SlurmError
from job_submit.bulletins import note_harm
from job_submit.complaints import log, log_to_stderr
from job_submit.guardian.actions import best_known_limits, left_as_set, record
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.guardian.remedies import has_our_memory_limit, has_our_time_limit, restoration
from job_submit.state_dir import StateDir

T = TypeVar("T")
MEMORY, TIME = "memory", "time"
RERUN_SUFFIX = ".slurmfit-rerun"
ATTEMPTS = 3
ACCOUNTING_WAIT_S = 10
REQUEUE_WAIT_S = 90
# slurmd refuses a launch in the second in which it revoked the first run's credential, and the job then fails.
RERUN_START = "now+2"
_OUT_OF_MEMORY_CODE = "253"


def cap_that_killed(job: QueuedJob, theirs: Container[str]) -> str | None:
    if has_our_memory_limit(job) and (job.reason == "OutOfMemory" or job.state == "OUT_OF_MEMORY"):
        return MEMORY
    if has_our_time_limit(job, theirs) and (job.reason == "TimeLimit" or job.state == "TIMEOUT"):
        return TIME
    return None


def rescue(
    job: QueuedJob, cap: str, state: StateDir, limits: SiteLimits | None, theirs: Container[str], journal: Journal
) -> bool:
    """Returns whether the job was requeued. That happens once, because afterwards its limits are not ours."""
    remedy = restoration(job, limits, theirs)
    helps = (remedy.memory_mib if cap == MEMORY else remedy.minutes) is not None
    with suppress(OSError):
        note_harm(state, job.marker.family)
    if not (job.can_requeue and helps):
        why = "a site limit leaves it no more" if job.can_requeue else "it cannot be requeued"
        record(journal, job.event(EventKind.KILLED, f"by its {cap} cap; {why}", time.time()))
        return False
    # No hold: Slurm's own two-minute wait covers the updates, and a job is never left held if this process dies.
    slurm.run("scontrol", "requeue", job.job_id)
    record(journal, job.event(EventKind.RESCUED, f"killed by its {cap} cap; rerun with {remedy}", time.time()))
    _retried(lambda: slurm.update_job(job.job_id, **remedy.fields))
    with suppress(SlurmError):
        _tell_owner(job, cap, keep_output=not (limits and limits.appends_output))
    return True


def _retried(command: Callable[[], T]) -> T:
    for attempt in range(1, ATTEMPTS):
        with suppress(SlurmError):
            return command()
        time.sleep(attempt)
    return command()


def _row_of(job: QueuedJob, *fields: str) -> list[str] | None:
    rows = slurm.queue(["JobID", *fields], f"--jobs={job.raw_id}")
    return next((row[1:] for row in rows if row[0] == job.raw_id), None)


def _tell_owner(job: QueuedJob, cap: str, keep_output: bool) -> None:
    comment, output, errors = _row_of(job, "Comment", "StdOut", "StdErr") or ("", "", "")
    if output == errors and output.endswith(f"/slurm-{job.raw_id}.out"):
        # squeue gets an array task's default name wrong.
        output = errors = f"{output.rpartition('/')[0]}/slurm-{job.job_id}.out"
    note = f"slurmfit reran this job as you asked for it, after its {cap} cap proved too low"
    changes = [("StdOut", output), ("StdErr", errors if errors != output else "")] if keep_output else []
    changes = [(name, path + RERUN_SUFFIX) for name, path in changes if path not in ("", "(null)", "/dev/null")]
    changes.append(("Comment", note if comment in ("", "(null)") else f"{comment} ({note})"))
    for name, value in changes:
        # One at a time, since older Slurm cannot redirect StdErr.
        with suppress(SlurmError):
            slurm.update_job(job.job_id, **{name: value})


def start_without_delay(job: QueuedJob, wait_s: float = REQUEUE_WAIT_S) -> None:
    """Lifts Slurm's wait after a requeue, which can only be done once the epilog has ended."""
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline:
        with suppress(SlurmError):
            state = (_row_of(job, "State") or [""])[0]
            if state == "PENDING":
                slurm.update_job(job.job_id, StartTime=RERUN_START)
            if state != "COMPLETING":
                return
        time.sleep(1)


def _step_ran_out_of_memory(job: QueuedJob, derived_code: str, signalled: bool) -> bool:
    """A step's kill leaves the job COMPLETED or FAILED, and a later step's failure hides it from the exit codes."""
    deadline = time.monotonic() + ACCOUNTING_WAIT_S
    while time.monotonic() < deadline:
        try:
            rows = slurm.run("sacct", "-nP", "-j", job.job_id, "-o", "JobIDRaw,State", timeout_s=5).splitlines()
        except SlurmError:
            break
        states = [row.partition("|")[2] for row in rows if row.partition("|")[0].partition(".")[0] == job.raw_id]
        if states and not {"RUNNING", "PENDING"} & set(states):
            # A job that its owner cancelled stays cancelled.
            return states[0] in ("COMPLETED", "FAILED", "OUT_OF_MEMORY", "TIMEOUT") and "OUT_OF_MEMORY" in states
        time.sleep(0.5)
    return derived_code == _OUT_OF_MEMORY_CODE and not signalled


def main(state: StateDir, raw_id: str) -> None:
    job = next((job for job in _retried(lambda: read_queue(f"--jobs={raw_id}")) if job.raw_id == raw_id), None)
    if job is None or job.waiting or job.active:
        return
    theirs = left_as_set(state)
    cap = cap_that_killed(job, theirs)
    derived_code = os.environ.get("SLURM_JOB_DERIVED_EC", "0")
    if cap is None and derived_code != "0" and has_our_memory_limit(job):
        signalled = not os.environ.get("SLURM_JOB_EXIT_CODE2", "0:0").endswith(":0")
        cap = MEMORY if _step_ran_out_of_memory(job, derived_code, signalled) else None
    if cap is None:
        return
    journal = Journal(state.journal)
    requeued = rescue(job, cap, state, best_known_limits(state), theirs, journal)
    journal.close()
    if requeued:
        _detach()
        start_without_delay(job)


def _detach() -> None:
    """End the epilog and go on alone. slurmctld kills the epilog's process group, and waits on its output."""
    left, right = os.pipe()
    if os.fork():
        os.close(right)
        os.read(left, 1)
        os._exit(0)
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nowhere, descriptor)
    os.close(right)


if __name__ == "__main__":
    log_to_stderr()
    try:
        main(StateDir(Path(sys.argv[1])), sys.argv[2])
    except SlurmError as error:
        log.error("could not rescue job %s: %s", sys.argv[2], error)
