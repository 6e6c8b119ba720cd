"""Lets the dependents of an array go as they would have if none of its tasks had needed a rerun.

Slurm judges a whole array by the worst exit code that any run of a task ever had. Once every task has succeeded, a
dependency on one of them means the same, and is judged by that task's last run.
"""

import re
import sys
import time
from collections import defaultdict
from contextlib import suppress

from feature_store.records import submission_id
from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmError
from feature_store.units import HOUR
from job_submit.guardian import endings
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.state.problem_log import log, log_to_stderr

# Accounting lags, and most of all after slurmdbd was down.
ACCOUNTING_LAG_S = 30
LONGEST_WAIT_S, LONGEST_PAUSE_S = HOUR, 10
_JOBS_IN_COMMAND = 200


def repair_dependents(task_id: str, task_count: int) -> None:
    """For the epilog of an array's last task. The dependents wait until that is over."""
    task = next((each for each in read_queue(f"--jobs={task_id}") if each.job_id == task_id), None)
    if not task or task.reason != "None" or endings.is_requeued(task) or not endings.exited_with_0(task):
        return
    if _all_others_completed(task, task_count):
        _depend_on(task)


def _all_others_completed(task: QueuedJob, task_count: int) -> bool:
    """Asks accounting only about tasks that the controller has forgotten, and waits for it while it is down."""
    array, started = submission_id(task.job_id), time.monotonic()
    unanswered_at = started
    while (now := time.monotonic()) < started + LONGEST_WAIT_S:
        answered = False
        with suppress(SlurmError):
            queued = {row[0]: row[1] for row in slurm.queue(["JobArrayID", "State"], f"--jobs={array}")}
            states = queued | {task.job_id: "COMPLETED"}
            # Tasks that ended together with this one may be about to be requeued by their own epilogs.
            if not set(states.values()) <= {"COMPLETED", "COMPLETING"}:
                return False
            if "COMPLETING" not in states.values():
                accounted = endings.accounted_states(array, task.marker) if len(states) < task_count else {}
                if list((accounted | states).values()).count("COMPLETED") == task_count:
                    return True
                answered = True
        # A task that was cancelled before it could start has no row at all.
        if answered and now > unanswered_at + ACCOUNTING_LAG_S:
            return False
        unanswered_at = unanswered_at if answered else time.monotonic()
        time.sleep(min(LONGEST_PAUSE_S, 0.5 + (now - started) / 4))
    log.error("gave up waiting to learn how the tasks of array %s ended; check slurmdbd", array)
    return False


def _depend_on(task: QueuedJob) -> None:
    # By job or array, then by dependency.
    waiting: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for job_id, dependency in slurm.queue(["JobArrayID", "Dependency"], "--states=PENDING"):
        waiting[job_id.partition("_")[0]][dependency].append(job_id)
    changes: defaultdict[str, list[str]] = defaultdict(list)
    for whole, by_dependency in waiting.items():
        for dependency, job_ids in by_dependency.items():
            if repaired := repaired_dependency(dependency, task.job_id):
                changes[repaired] += [whole] if len(by_dependency) == 1 else job_ids
    for dependency, job_ids in changes.items():
        for start in range(0, len(job_ids), _JOBS_IN_COMMAND):
            try:
                slurm.update_job(",".join(job_ids[start : start + _JOBS_IN_COMMAND]), Dependency=dependency)
            except SlurmError as error:
                log.error("could not repair every dependent of %s: %s", task.job_id, error)


def repaired_dependency(dependency: str, task_id: str) -> str | None:
    """Takes squeue's form, such as afterok:7_*(unfulfilled),singleton(unfulfilled). None if it needs no repair."""
    array, any_of = task_id.partition("_")[0], "?" in dependency
    repairs = {
        f"{kind}:{array}_*(unfulfilled)": f"{repaired}:{task_id}"
        for kind, repaired in (("afterok", "afterok"), ("aftercorr", "afterok"), ("afternotok", "afternotok"))
    }
    terms = re.split("[,?]", dependency)
    # Slurm refuses a term on a job that it has forgotten, and a failed term can be one.
    live = [term for term in terms if not term.endswith("(failed)")]
    if repairs.keys().isdisjoint(terms) or (live != terms and not any_of):
        return None
    live = [repairs.get(term) or term.removesuffix("(unfulfilled)") for term in live]
    return ("?" if any_of else ",").join(live)


if __name__ == "__main__":
    log_to_stderr()
    try:
        repair_dependents(sys.argv[1], int(sys.argv[2]))
    except SlurmError as error:
        log.error("could not see to the dependents of %s: %s", sys.argv[1], error)
