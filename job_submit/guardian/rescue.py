"""Reruns a job that a cap killed or cut short, or that was evicted from a loan, with its original request.

slurmfit-epilog runs this module as SlurmUser, while the job's dependents still wait. It reads no configuration
and no store, so that neither can stand in a rescue's way.
"""

import os
import sys
import time
from collections.abc import Callable, Container
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from feature_store.journal.records import EventKind
from feature_store.journal.segments import Journal
from feature_store.resource import MEMORY, Resource
from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmError
from feature_store.slurm.lending import find_eviction
from feature_store.slurm.limits import SiteLimits
from job_submit.guardian import kills
from job_submit.guardian.actions import apply_remedies, best_known_limits, left_as_set, record
from job_submit.guardian.cancellations import cancelled_since_its_end
from job_submit.guardian.dependents import repair_dependents
from job_submit.guardian.kills import AccountedRun, cap_that_killed
from job_submit.guardian.queue import ENDED_STATES, QueuedJob, read_queue
from job_submit.guardian.remedies import Remedy, has_our_memory_limit, has_our_time_limit, restoration
from job_submit.guardian.rerun_note import EVICTED, NOTE_FIELDS, append_note
from job_submit.state.directory import StateDir, read_published
from job_submit.state.problem_log import log, log_to_stderr
from job_submit.state.status import note_harm

T = TypeVar("T")
RERUN_SUFFIX = ".slurmfit-rerun"
ATTEMPTS = 3
# Longer than the default KillWait, for which a step can outlive its job.
ACCOUNTING_WAIT_S = 45
# Every capped job is held this long while slurmdbd is down.
ACCOUNTING_DOWN_WAIT_S = 10
REQUEUE_WAIT_S = 90
# slurmd refuses a launch in the second in which it revoked the first run's credential, and the job then fails.
RERUN_START = "now+2"
_OUT_OF_MEMORY_CODE = "253"


def rescue(
    job: QueuedJob,
    cap: Resource,
    state: StateDir,
    limits: SiteLimits | None,
    theirs: Container[str],
    journal: Journal,
    limits_may_be_old: bool = False,
) -> bool:
    """Returns whether the job will run again. That happens once, because afterwards its limits are not ours."""

    @cache
    def current_limits() -> SiteLimits | None:
        return best_known_limits(state) if limits_may_be_old else limits

    def helps(remedy: Remedy) -> bool:
        return (remedy.memory_mib if cap is MEMORY else remedy.minutes) is not None

    # Slurm ignores scancel from the job's end until its requeue, so all that can wait comes after that.
    requeued = job.can_requeue and (
        helps(restoration(job, limits, theirs)) or helps(restoration(job, current_limits(), theirs))
    )
    if requeued:
        # No hold: Slurm's own two-minute wait covers the updates, and a job is never left held if this process dies.
        # No second attempt either, which would revive a job that was cancelled after the first.
        slurm.run("scontrol", "requeue", job.job_id)
    with suppress(OSError):
        note_harm(state, job.marker.family)
    site = current_limits()
    remedy, evicted = restoration(job, site, theirs), cap is MEMORY and job.marker.lent
    if not job.can_requeue:
        why_not = "it cannot be requeued"
    elif not (requeued and helps(remedy)):
        why_not = "a site limit leaves it no more"
    elif cancelled_since_its_end(job):
        why_not = "it was cancelled before its rerun"
    else:
        cause = EVICTED if evicted else f"killed by its {cap} cap"
        record(journal, job.event(EventKind.RESCUED, f"{cause}; rerun with {remedy}", time.time()))
        _retried(lambda: slurm.update_job(job.job_id, **remedy.fields))
        with suppress(SlurmError):
            _tell_owner(job, cap, keep_output=not (site and site.appends_output))
        return True
    cause = EVICTED if evicted else f"by its {cap} cap"
    record(journal, job.event(EventKind.KILLED, f"{cause}; {why_not}", time.time()))
    if requeued:
        _retried(lambda: slurm.run("scancel", job.job_id))
    return False


def _restore_if_evicted(job: QueuedJob, state: StateDir, theirs: Container[str]) -> bool:
    """Whether its node's agent has just requeued it. Such a job runs again even if a site limit leaves it no more."""
    if not (job.restarts and job.marker.lent and has_our_memory_limit(job)):
        return False
    (comment,) = _retried(lambda: _row_of(job, "admin_comment")) or ("",)
    if not (eviction := find_eviction(comment)) or eviction.restarts != job.restarts:
        return False
    with suppress(OSError):
        note_harm(state, job.marker.family)
    site = best_known_limits(state)
    remedy = restoration(job, site, theirs)
    detail = f"{EVICTED}; rerun with {remedy or 'the same booking'}"
    with closing(Journal(state.journal)) as journal:
        record(journal, replace(job, used_s=eviction.used_s).event(EventKind.RESCUED, detail, time.time()))
    fields: dict[str, object] = dict(remedy.fields)
    if remedy.memory_mib is None:
        # Or the end of the rerun would be taken for this eviction.
        fields["AdminComment"] = comment.replace(str(eviction), str(eviction._replace(restarts=0)))
    _retried(lambda: slurm.update_job(job.job_id, **fields))
    with suppress(SlurmError):
        _tell_owner(job, MEMORY, keep_output=not (site and site.appends_output))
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


def _tell_owner(job: QueuedJob, cap: Resource, keep_output: bool) -> None:
    comment, output, errors, *facts = _row_of(job, "Comment", "StdOut", "StdErr", *NOTE_FIELDS) or ("", "", "")
    if output == errors and output.endswith(f"/slurm-{job.raw_id}.out"):
        # squeue gets an array task's default name wrong.
        output = errors = f"{output.rpartition('/')[0]}/slurm-{job.job_id}.out"
    # slurmfit-task-prolog finds the note by its letters, commas and spaces.
    cause = f"it was {EVICTED}" if cap is MEMORY and job.marker.lent else f"its {cap} cap proved too low"
    note = f"slurmfit reran this job as you asked for it, after {cause}"
    changes = [("StdOut", output), ("StdErr", errors if errors != output else "")] if keep_output else []
    changes = [(name, path + RERUN_SUFFIX) for name, path in changes if path not in ("", "(null)", "/dev/null")]
    changes.append(("Comment", note if comment in ("", "(null)") else f"{comment} ({note})"))
    for name, value in changes:
        # One at a time, since older Slurm cannot redirect StdErr.
        with suppress(SlurmError):
            slurm.update_job(job.job_id, **{name: value})
    append_note(job, cap, output, RERUN_SUFFIX if keep_output else "", facts)


def _state_after_epilog(job: QueuedJob, wait_s: float) -> str:
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline:
        with suppress(SlurmError):
            if (state := (_row_of(job, "State") or [""])[0]) != "COMPLETING":
                return state
        time.sleep(1)
    return ""


def start_without_delay(job: QueuedJob, wait_s: float = REQUEUE_WAIT_S) -> None:
    """Lifts Slurm's wait after a requeue, which can only be done once the epilog has ended."""
    if _state_after_epilog(job, wait_s) == "PENDING":
        with suppress(SlurmError):
            _retried(lambda: slurm.update_job(job.job_id, StartTime=RERUN_START))


def _accounted_runs(job: QueuedJob) -> list[AccountedRun]:
    """Waits for accounting, which lags. Empty if it does not show the job's end in time."""
    started = answered = time.monotonic()
    # Each run has its own SubmitTime. Without it, the run before could be taken for this one.
    submitted_at = int((_retried(lambda: _row_of(job, "SubmitTime")) or ["0"])[0]) if job.restarts else 0
    runs: list[AccountedRun] = []
    while True:
        with suppress(SlurmError):
            runs, answered = kills.ended_runs(job, kills.read_runs([job.job_id])), time.monotonic()
            runs = runs if runs and runs[-1].submitted_at >= submitted_at else []
            if runs and not kills.may_yet_show_a_kill(job, runs[-1]):
                return runs
        now = time.monotonic()
        if now - started > ACCOUNTING_WAIT_S or now - answered > ACCOUNTING_DOWN_WAIT_S:
            log.warning("accounting does not show how every step of job %s ended; check slurmdbd", job.job_id)
            return runs
        time.sleep(min(3, 0.1 + (now - started) / 4))


def main(state: StateDir, raw_id: str) -> None:
    job = next((job for job in _retried(lambda: read_queue(f"--jobs={raw_id}")) if job.raw_id == raw_id), None)
    if job is None or job.waiting or job.active:
        return
    theirs, detached = left_as_set(state), False
    if _restore_if_evicted(job, state, theirs):
        _detach()
        return start_without_delay(job)
    task_count = int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 0)) if "_" in job.job_id else 0
    cap, runs = cap_that_killed(job, theirs), []
    if not cap and (task_count or has_our_memory_limit(job) or has_our_time_limit(job, theirs)):
        runs = _accounted_runs(job)
    if runs and len(runs) <= job.restarts:
        # Someone else has requeued it, as jobs do on --signal. The next run must not meet the cap again.
        if runs[-1].met_a_cap(job.marker) and (remedy := restoration(job, best_known_limits(state), theirs)):
            with closing(Journal(state.journal)) as journal:
                apply_remedies([(job, remedy)], EventKind.RESTORED, ", because it was requeued at its cap", journal)
        return
    if runs:
        runs[-1].out_of_memory |= _derived_code_shows_a_kill()
        cap = cap_that_killed(job, theirs, runs[-1])
    elif not cap and has_our_memory_limit(job) and not job.marker.over and _derived_code_shows_a_kill():
        # Until the epilog is over, the queue shows a job that was cancelled just as one that succeeded.
        if detached := job.reason != "NonZeroExitCode":
            _detach()
        cap = MEMORY if not detached or _state_after_epilog(job, REQUEUE_WAIT_S) in ENDED_STATES else None
    if cap:
        with closing(Journal(state.journal)) as journal:
            limits = read_published(state.limits, SiteLimits)
            will_run = rescue(job, cap, state, limits, theirs, journal, limits_may_be_old=True)
        if will_run:
            if not detached:
                _detach()
            start_without_delay(job)
    elif task_count and runs and runs[-1].state == "COMPLETED":
        repair_dependents(job, task_count, theirs)


def _derived_code_shows_a_kill() -> bool:
    """All there is where accounting is down or keeps no steps. Its absence proves nothing."""
    return os.environ.get("SLURM_JOB_DERIVED_EC") == _OUT_OF_MEMORY_CODE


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
