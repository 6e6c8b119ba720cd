"""Returns a job with a loan to the queue with its own request, before it begins on a node that does not lend.

slurmfit-prolog runs this module as SlurmUser, while the job waits for it.
"""

import sys
import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from feature_store.journal.records import EventKind
from feature_store.journal.segments import Journal
from feature_store.slurm import commands as slurm
from job_submit.guardian.actions import best_known_limits, record
from job_submit.guardian.queue import read_queue
from job_submit.guardian.remedies import Remedy, restoration
from job_submit.guardian.rescue import RERUN_START, retried
from job_submit.state.directory import StateDir


def send_back(state: StateDir, job_id: str) -> None:
    job = next((job for job in retried(lambda: read_queue(f"--jobs={job_id}")) if job.job_id == job_id), None)
    if not (job and job.active and job.marker.lent):
        return
    # None if it has its own request already, or a site limit leaves it no more.
    memory_mib = restoration(replace(job, state="PENDING"), best_known_limits(state)).memory_mib
    if memory_mib is None:
        return
    remedy = Remedy(memory_mib=memory_mib, per_cpu=job.marker.per_cpu)
    # Its owner's --no-requeue is about running twice, and it has not run.
    if not job.can_requeue:
        retried(lambda: slurm.update_job(job_id, Requeue=1))
    try:
        retried(lambda: slurm.run("scontrol", "requeue", "Incomplete", job_id))
        retried(lambda: slurm.update_job(job_id, **remedy.fields, StartTime=RERUN_START))
    finally:
        if not job.can_requeue:
            retried(lambda: slurm.update_job(job_id, Requeue=0))
    with closing(Journal(state.journal)) as journal:
        record(journal, job.event(EventKind.RESTORED, f"{remedy}, because its node does not lend", time.time()))


if __name__ == "__main__":
    send_back(StateDir(Path(sys.argv[1])), sys.argv[2])
