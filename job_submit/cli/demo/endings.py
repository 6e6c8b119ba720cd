"""Makes up how the demonstration's jobs end, since there is no Slurm to run them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from feature_store.journal.segments import Journal
from feature_store.marker import Marker
from feature_store.units import MINUTE
from job_submit.cli.demo.history import ACCOUNT, HEADER, PARTITION, Kind, accounting_rows
from job_submit.guardian.queue import QueuedJob
from job_submit.guardian.rescue import Rescue
from job_submit.state.directory import StateDir

# Each stands in for one of Slurm's commands, and notes the changes that it is asked for.
_STAND_IN = '#!/bin/sh\ncase $1 in requeue | update) echo "${0##*/} $*" >>"${0%/*}/calls" ;; esac\n'


class Submitted(NamedTuple):
    job_id: int
    # Its `uses_mib` and `uses_s` are what this job will use.
    kind: Kind
    marker: Marker
    time: int

    @property
    def memory_mib(self) -> int:
        return self.marker.memory_mib.applied if self.marker.memory_mib else self.kind.asked_mib

    @property
    def minutes(self) -> int:
        return self.marker.minutes.applied if self.marker.minutes else self.kind.asked_s // MINUTE

    @property
    def killed_after_s(self) -> int | None:
        killed = self.marker.memory_cap and not self.marker.lent and self.kind.uses_mib > self.memory_mib
        return round(self.kind.uses_s / 2) if killed else None


def run_rescue(job: Submitted, state: StateDir, directory: Path) -> list[str]:
    """The epilog's own code, with stand-ins for Slurm's commands in `directory`. Returns what it told Slurm."""
    directory.mkdir()
    for name in ("scontrol", "squeue"):
        (directory / name).write_text(_STAND_IN)
        (directory / name).chmod(0o755)
    killed = QueuedJob(
        raw_id=str(job.job_id),
        job_id=str(job.job_id),
        state="COMPLETING",
        reason="OutOfMemory",
        minutes=job.minutes,
        used_s=job.killed_after_s or 0,
        memory_mib=job.memory_mib,
        nodes=1,
        cpus=job.kind.cpus,
        partition=PARTITION,
        qos="normal",
        account=ACCOUNT,
        user=job.kind.user,
        can_requeue=True,
        restarts=0,
        marker=job.marker,
    )
    os.environ["PATH"] = str(directory)
    with closing(Journal(state.journal)) as journal:
        Rescue(killed, state, journal).after_ending(step_status=0)
    return (directory / "calls").read_text().splitlines()


def ended_export(jobs: Sequence[Submitted]) -> Iterator[str]:
    """What `sacct -D -P` would print."""
    yield f"{HEADER}|AdminComment"
    for job in jobs:
        kind, start = job.kind, job.time
        runs = [(kind._replace(asked_mib=job.memory_mib, asked_s=job.minutes * MINUTE), "COMPLETED")]
        if job.killed_after_s:
            first = runs[0][0]._replace(uses_mib=job.memory_mib, uses_s=job.killed_after_s)
            runs = [(first, "OUT_OF_MEMORY"), (kind, "COMPLETED")]
        for run, state in runs:
            allocation, step = accounting_rows(job.job_id, run, state, start, start)
            yield from (f"{allocation}|{job.marker}", f"{step}|")
            start += round(run.uses_s)
