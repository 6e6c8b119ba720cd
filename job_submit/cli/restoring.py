"""Gives selected jobs their requests back. Needs only Slurm."""

from pathlib import Path

from feature_store.errors import SlurmfitError
from job_submit.cli.invocation import Invocation
from job_submit.config.settings import Settings
from job_submit.guardian.actions import restore_all
from job_submit.guardian.queue import QueuedJob, read_queue
from job_submit.reports.output import say, warn
from job_submit.state.directory import StateDir
from job_submit.state.pauses import Selection, whole_job_id
from job_submit.state.problem_log import log_to_stderr


def restore(invocation: Invocation, selections: list[Selection], why: str) -> None:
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


def _is_selected(job: QueuedJob, selections: list[Selection]) -> bool:
    ids = (job.job_id, job.raw_id, whole_job_id(job.job_id))
    return any(
        each.selects(job_ids=ids, user=job.user, account=job.account, partition=job.partition) for each in selections
    )
