"""Reruns a job that failed under a cap, once, with its original request.

slurmfit-epilog runs this module as SlurmUser, while the job's dependents still wait. It reads no configuration
and no store, so that neither can stand in a rescue's way.
"""

import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from feature_store.journal.records import EventKind
from feature_store.journal.segments import Journal
from feature_store.marker import RERUN_NOTE
from feature_store.records import submission_id
from feature_store.resource import MEMORY, TIME, Resource
from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmError, SlurmJobFinished
from feature_store.units import parse_seconds
from job_submit.guardian import endings
from job_submit.guardian.actions import apply_remedies, best_known_limits, left_as_set, record
from job_submit.guardian.command_lines import read_command_lines, signalled_early
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.guardian.remedies import has_hard_cap, has_our_time_limit, restoration, with_note, without_caps
from job_submit.state import harm
from job_submit.state.directory import StateDir
from job_submit.state.problem_log import log, log_to_stderr

T = TypeVar("T")
ATTEMPTS = 3
_CANCELLED = "it was cancelled before its rerun"
# Slurm makes a requeued job wait two minutes, unless its start time is still to come when the first run is cleared.
RERUN_START = "now+5"
# Of a step, as older and newer releases print it.
_OUT_OF_MEMORY_STATUSES = (253, 125)


class Rescue:
    def __init__(self, job: QueuedJob, state: StateDir, journal: Journal) -> None:
        self._job, self._state, self._journal = job, state, journal
        self._theirs = left_as_set(state)

    def after_ending(self, step_status: int) -> None:
        """For the endings that the epilog's script cannot judge."""
        job = self._job
        if job.restarts:
            return self._after_requeue_by_another()
        cap = endings.cap_reached(job, self._theirs)
        step_killed = step_status in _OUT_OF_MEMORY_STATUSES and has_hard_cap(job)
        cap = cap or (MEMORY if step_killed else None) or (TIME if self._was_signalled_early() else None)
        if not (cap or has_hard_cap(job)):
            return
        if job.reason == "None" and not (step_status and endings.exited_with_0(job)):
            return
        if job.can_requeue:
            # No second attempt, which would revive a job that was cancelled after the first.
            slurm.run("scontrol", "requeue", job.job_id)
            self.after_requeue(cap)
        else:
            self._spare_family()
            self._record_not_rerun(cap, "it cannot be requeued")

    def after_requeue(self, cap: Resource | None) -> None:
        """`cap` is the one that is known to have stopped the job."""
        job = self._job
        self._spare_family()
        remedy, why_not = restoration(job, best_known_limits(self._state), self._theirs), ""
        if (remedy.minutes if cap is TIME else remedy.memory_mib) is None:
            why_not = "a site limit leaves it no more"
        with suppress(SlurmError):
            why_not = _CANCELLED if endings.was_cancelled_with_others(job) else why_not
        if why_not:
            retried(lambda: slurm.run("scancel", job.job_id))
            return self._record_not_rerun(cap, why_not)
        if "_" in job.job_id:
            with suppress(OSError):
                harm.note_rerun_in(self._state, submission_id(job.job_id))
        try:
            retried(lambda: slurm.update_job(job.job_id, **remedy.fields))
        except SlurmJobFinished:
            return self._record_not_rerun(cap, _CANCELLED)
        except SlurmError:
            # The guardian's account may have more luck, in the two minutes for which the job now waits.
            harm.note_updates(self._state, 0, [job.job_id])
            self._record(EventKind.KILLED, f"{self._cause(cap)}; Slurm refused to give it its request back")
            raise
        harm.note_updates(self._state, 1, [])
        self._record(EventKind.RESCUED if cap else EventKind.RERUN, f"{self._cause(cap)}; rerun with {remedy}")
        (comment,) = endings.row_of(job, "Comment")
        fields = {"Comment": with_note(comment, f"{RERUN_NOTE} as you asked for it: {self._cause(cap)}")}
        # Its whole limit may no longer fit. Slurm then gives it the time that is left.
        fields |= {"TimeMin": "1"} if job.deadline else {}
        slurm.update_job(job.job_id, **fields, StartTime=RERUN_START)

    def _after_requeue_by_another(self) -> None:
        """Only a first run is rerun, so the next must not have a cap."""
        job = self._job
        if not endings.is_requeued(job):
            return
        remedy = without_caps(job, best_known_limits(self._state), self._theirs)
        apply_remedies([(job, remedy)], EventKind.RESTORED, ", because it was requeued", self._journal)

    def _was_signalled_early(self) -> bool:
        if not has_our_time_limit(self._job, self._theirs) or self._job.reason == "TimeLimit":
            return False
        with suppress(SlurmError):
            line = read_command_lines([self._job], endings.ACCOUNTING_WAIT_S * 5).get(self._job.marker.token)
            return bool(line and signalled_early(self._job, line.signal_lead_s))
        return False

    def _spare_family(self) -> None:
        """Its waiting jobs would start in the place of those that fail, long before the guardian's next look."""
        job, state = self._job, self._state
        with suppress(SlurmError):
            limits, waiting = best_known_limits(state), read_queue("--states=PENDING", f"--user={job.user}")
            family = [each for each in waiting if each.marker.family == job.marker.family and not each.restarts]
            remedies = [(each, without_caps(each, limits, self._theirs)) for each in family]
            apply_remedies(remedies, EventKind.RESTORED, ", because a cap harmed its family", self._journal)

    def _cause(self, cap: Resource | None) -> str:
        return f"killed by its {cap} cap" if cap else "failed under its memory cap"

    def _record_not_rerun(self, cap: Resource | None, why: str) -> None:
        if cap:
            self._record(EventKind.KILLED, f"{self._cause(cap)}; {why}")

    def _record(self, kind: EventKind, detail: str) -> None:
        record(self._journal, self._job.event(kind, detail, time.time()))


def retried(command: Callable[[], T]) -> T:
    for attempt in range(1, ATTEMPTS):
        with suppress(SlurmError):
            return command()
        time.sleep(attempt)
    return command()


def main(state: StateDir, job_id: str, step_status: int, ending: list[str]) -> None:
    """`ending` is given if the script has requeued the job: the Reason, TimeUsed and EndTime that Slurm then reset."""
    job = next((job for job in retried(lambda: read_queue(f"--jobs={job_id}")) if job.job_id == job_id), None)
    if job is None or job.active:
        return
    with closing(Journal(state.journal)) as journal:
        if not ending:
            return Rescue(job, state, journal).after_ending(step_status)
        reason, used, end_time = ending
        job = replace(job, reason=reason, used_s=parse_seconds(used), end_time=int(end_time))
        cap = endings.cap_reached(job, left_as_set(state))
        Rescue(job, state, journal).after_requeue(MEMORY if step_status in _OUT_OF_MEMORY_STATUSES else cap)


if __name__ == "__main__":
    log_to_stderr()
    try:
        main(StateDir(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3]), sys.argv[4:])
    except SlurmError as error:
        log.error("could not rescue job %s: %s", sys.argv[2], error)
