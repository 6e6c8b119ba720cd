"""Lets the dependents of an array go as they would have if none of its tasks had needed a rerun.

Slurm judges a whole array by the worst exit code that any run of a task ever had. Once every task has succeeded, a
dependency on one of them means the same, and is judged by that task's last run.
"""

import re
import time
from collections import defaultdict
from collections.abc import Container

from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmError
from job_submit.guardian import kills
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.state.problem_log import log

STEPS_WAIT_S = 40
_JOBS_IN_COMMAND = 200


def repair_dependents(task: QueuedJob, task_count: int, theirs: Container[str]) -> None:
    """For the epilog of a task that succeeded: dependents wait until that is over. Only the last task's acts."""
    array = task.job_id.partition("_")[0]
    if slurm.run("squeue", "-h", "--all", f"--jobs={array}", "--states=PD,R,S", "-o", "%i"):
        return
    runs = {
        job_id: own
        for job_id, every in kills.read_runs([array], "--allocations").items()
        if (own := kills.runs_since_submission(every, task.marker))
    }
    rerun = [job_id for job_id, own in runs.items() if len(own) > 1]
    # A task that was cancelled before it could start has no row.
    if not rerun or sum(own[-1].state == "COMPLETED" for own in runs.values()) != task_count:
        return
    if _any_met_a_cap(rerun, task) and _all_stay_completed(array, theirs):
        _depend_on(task)


def _any_met_a_cap(rerun: list[str], task: QueuedJob) -> bool:
    """A task that failed by itself and was requeued would have counted against the array without slurmfit too."""
    batches = (rerun[start : start + _JOBS_IN_COMMAND] for start in range(0, len(rerun), _JOBS_IN_COMMAND))
    return any(
        run.met_a_cap(task.marker) for batch in batches for own in kills.read_runs(batch).values() for run in own[:-1]
    )


def _all_stay_completed(array: str, theirs: Container[str]) -> bool:
    """Tasks that ended together with this one may be about to be requeued by their own epilogs."""
    deadline = time.monotonic() + STEPS_WAIT_S
    while True:
        tasks = [task for task in read_queue(f"--jobs={array}") if task.state != "COMPLETED"]
        if any(task.state != "COMPLETING" for task in tasks):
            return False
        runs, undecided = kills.read_runs(task.job_id for task in tasks) if tasks else {}, False
        for task in tasks:
            own = kills.ended_runs(task, runs)
            if len(own) <= task.restarts or kills.cap_that_killed(task, theirs, own[-1]):
                return False
            undecided |= kills.may_yet_show_a_kill(task, own[-1])
        if not undecided or time.monotonic() > deadline:
            return True
        time.sleep(1)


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
    # Other tasks can still be in their nodes' epilogs.
    return "?".join(live) if any_of else ",".join([*live, f"afterany:{array}"])
