"""Generated history. No real job or person is behind it."""

import random
from datetime import datetime
from typing import NamedTuple

from feature_store.slurm.limits import Bounds, NodeKind, Partition, SiteLimits
from feature_store.units import DAY, HOUR, MINUTE

CLUSTER, PARTITION, ACCOUNT = "demo", "main", "proj"
HEADER = (
    "JobID|User|Account|Partition|State|Submit|Start|End|ElapsedRaw|"
    "TimelimitRaw|NNodes|NCPUS|NTasks|ReqMem|MaxRSS|TotalCPU|JobName"
)


class Kind(NamedTuple):
    user: str
    name: str
    cpus: int
    asked_mib: int
    asked_s: int
    uses_mib: float
    uses_s: float
    # The standard deviation of the logarithm of use.
    spread: float


KINDS = (
    Kind("user1", "align", 4, 8192, 2 * HOUR, 200, 70, 0.03),
    Kind("user1", "sort", 2, 16384, 12 * HOUR, 3000, 40 * MINUTE, 0.15),
    Kind("user2", "assemble", 8, 4096, 4 * HOUR, 5200, 3 * HOUR, 0.05),
    Kind("user2", "plot", 1, 4096, HOUR, 700, 4 * MINUTE, 0.3),
    Kind("user3", "simulate", 16, 32768, DAY, 30500, 22 * HOUR, 0.02),
    Kind("user4", "train", 8, 65536, 2 * DAY, 9000, 5 * HOUR, 0.4),
)


def drawn_run(kind: Kind, generator: random.Random) -> tuple[Kind, str]:
    """What one job of the kind used, and how it ended."""
    peak_mib = kind.uses_mib * generator.lognormvariate(0, kind.spread)
    elapsed_s, state = round(kind.uses_s * generator.lognormvariate(0, kind.spread)), "COMPLETED"
    if peak_mib > kind.asked_mib:
        peak_mib, state = kind.asked_mib, "OUT_OF_MEMORY"
    elif elapsed_s > kind.asked_s:
        elapsed_s, state = kind.asked_s, "TIMEOUT"
    return kind._replace(uses_mib=peak_mib, uses_s=elapsed_s), state


def accounting_rows(job_id: int, run: Kind, state: str, submit: int, start: int) -> tuple[str, str]:
    """The job's row and its batch step's, for a run that used just what `run` says."""
    elapsed_s = round(run.uses_s)
    times = "|".join(datetime.fromtimestamp(time).isoformat() for time in (submit, start, start + elapsed_s))
    cpu_time = f"{round(0.6 * run.cpus * elapsed_s / MINUTE)}:00"
    shared = f"{state}|{times}|{elapsed_s}"
    request = f"{run.asked_s // MINUTE}|1|{run.cpus}||{run.asked_mib}M"
    return (
        f"{job_id}|{run.user}|{ACCOUNT}|{PARTITION}|{shared}|{request}||{cpu_time}|{run.name}_{job_id}",
        f"{job_id}.batch||{ACCOUNT}||{shared}||1|{run.cpus}|1||{round(run.uses_mib * 1024)}K|{cpu_time}|batch",
    )


def generated_limits(now: float, cluster: str = CLUSTER) -> SiteLimits:
    partition = Partition(Bounds(max_time_s=2 * DAY), (NodeKind(256_000, 64, 1, 8),), True, HOUR, 500, True)
    return SiteLimits(cluster, now, {PARTITION: partition}, epilog_installed=True)
