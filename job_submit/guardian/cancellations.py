"""Finds a scancel that Slurm dropped because the job had just ended. Only slurmctld's log keeps a trace of it."""

import os
import pwd
import re
from pathlib import Path

from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmError
from job_submit.guardian.queue import QueuedJob

_TAIL_BYTES = 2**22
_REQUEST = re.compile(r" _slurm_rpc_kill_job: REQUEST_KILL_JOB JobId=(\S+) uid (\d+)$", re.MULTILINE)


def cancelled_since_its_end(job: QueuedJob) -> bool:
    """False also where there is no log that this user may read."""
    try:
        entitled = {0, pwd.getpwnam(job.user).pw_uid}
        with Path(slurm.settings().get("SlurmctldLogFile", "")).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            tail = file.read().decode(errors="replace")
    except (OSError, KeyError, SlurmError):
        return False
    # A request before the end only sent a signal, or the job would have ended as cancelled.
    _, *after_ends = re.split(rf"(?:_job_complete:|Time limit exhausted for) JobId={job.job_id}\b", tail)
    requests = _REQUEST.findall(after_ends[-1]) if after_ends else []
    return any(int(uid) in entitled and _names(target, job) for target, uid in requests)


def _names(target: str, job: QueuedJob) -> bool:
    array, _, task = job.job_id.partition("_")
    if target in (job.raw_id, job.job_id, array, f"{array}_*"):
        return True
    ranges = re.findall(r"(\d{1,10})(?:-(\d{1,10}))?", target.removeprefix(array))
    in_range = bool(task) and any(int(first) <= int(task) <= int(last or first) for first, last in ranges)
    return in_range and target.startswith(f"{array}_")
