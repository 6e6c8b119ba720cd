"""Gives selected jobs their requests back. Needs only Slurm."""

import time
from pathlib import Path

from feature_store.errors import SlurmfitError
from job_submit.cli.invocation import Invocation
from job_submit.config.settings import Settings
from job_submit.guardian.actions import restore_all
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.guardian.remedies import has_our_memory_limit
from job_submit.reports.output import say, warn
from job_submit.state.directory import StateDir
from job_submit.state.pauses import Selection, whole_job_id
from job_submit.state.problem_log import log_to_stderr

LOOK_EVERY_S = 5
IDS_SHOWN = 10


def restore(invocation: Invocation, selections: list[Selection], why: str, wait: bool = False) -> None:
    log_to_stderr()
    try:
        state = invocation.config.state
    except SlurmfitError as error:
        # A bad configuration may be the very reason that the guardian is down.
        warn(f"restoring without the configuration: {error}")
        state = StateDir(Path(Settings().state_dir))
    selected = [job for job in read_queue() if _is_selected(job, selections)]
    restored, refusals = restore_all(state, why, selected)
    say(f"restored {restored:,} jobs. A running job's memory cannot grow; the epilog reruns it if its cap kills it.")
    if any(job.active and job.marker.frequency for job in selected):
        say("A running job keeps its lower CPU frequency, and has the time to make up for it.")
    if refusals:
        raise SlurmfitError(
            f"Slurm refused {len(refusals):,}. Run it again as an Operator. The first was {refusals[0]}"
        )
    shown: list[str] = []
    while wait and (jobs := [job for job in read_queue() if _is_selected(job, selections) and _depends_on_us(job)]):
        # One that was preempted or requeued meanwhile is waiting again.
        restore_all(state, why, jobs)
        if (ids := [job.job_id for job in jobs]) != shown:
            say(f"waiting for {len(ids):,} jobs with less memory to end: {' '.join(ids[:IDS_SHOWN])}. Ctrl-C is safe.")
        shown = ids
        time.sleep(LOOK_EVERY_S)


def _depends_on_us(job: QueuedJob) -> bool:
    """A job that is completing has yet to pass the epilog."""
    return has_our_memory_limit(job) and (job.waiting or job.active or job.state == "COMPLETING")


def _is_selected(job: QueuedJob, selections: list[Selection]) -> bool:
    ids = (job.job_id, job.raw_id, whole_job_id(job.job_id))
    return any(
        each.selects(job_ids=ids, user=job.user, account=job.account, partition=job.partition) for each in selections
    )
