"""What each partition's CPUs and queue are doing at this moment."""

from collections import defaultdict
from statistics import fmean

from msgspec import Struct

from feature_store.slurm import commands as slurm
from feature_store.slurm.nodes import is_stranding, node_of
from feature_store.units import parse_mib, parse_tres

# Other jobs wait for their owner, another job, a time or a limit, and free CPUs would not start them.
_WAITS_FOR_NODES = ("Resources", "Priority", "None", "Nodes required", "ReqNodeNotAvail")
_CLOSED = ("DOWN", "DRAIN", "FAIL", "FUTURE", "MAINT", "NOT_RESPONDING", "*")


class PartitionLoad(Struct, kw_only=True):
    # A node in several partitions counts in each. The free CPUs of one that takes no jobs count nowhere.
    busy_cpus: int = 0
    stranded_cpus: int = 0
    idle_cpus: int = 0
    waiting_jobs: int = 0
    # Of those jobs, so far.
    mean_wait_s: float = 0
    longest_wait_s: float = 0


class Load(Struct, frozen=True):
    time: float = 0
    partitions: dict[str, PartitionLoad] = {}


def read_load(now: float) -> Load:
    waits_s: defaultdict[str, list[float]] = defaultdict(list)
    mibs: defaultdict[str, list[float]] = defaultdict(list)
    fields = ("Partition", "Reason", "SubmitTime", "tres-alloc")
    for partitions, reason, submitted, asked in slurm.queue(fields, "--states=PENDING", "--noconvert"):
        if not reason.startswith(_WAITS_FOR_NODES):
            continue
        tres = parse_tres(asked)
        for name in partitions.split(","):
            waits_s[name].append(max(0, now - int(submitted)))
            mibs[name].append(parse_mib(tres.get("mem", "0")) / int(tres.get("node", 1)))
    loads = defaultdict(PartitionLoad)
    for name, waits in waits_s.items():
        loads[name] = PartitionLoad(waiting_jobs=len(waits), mean_wait_s=fmean(waits), longest_wait_s=max(waits))
    wanted_mib = {name: fmean(each) for name, each in mibs.items()}
    for record in slurm.show("node"):
        node, busy = node_of(record), int(record["CPUAlloc"])
        free = 0 if any(word in record["State"] for word in _CLOSED) else max(0, node.cpus - busy)
        waiting_mib = max((wanted_mib.get(name, 0) for name in node.partitions), default=0)
        stranded = free if is_stranding(node, int(record["AllocMem"]), waiting_mib) else 0
        for name in node.partitions:
            loads[name].busy_cpus += busy
            loads[name].stranded_cpus += stranded
            loads[name].idle_cpus += free - stranded
    return Load(now, dict(loads))
