"""Finds Slurm's jobs among the cgroups, and reads what the kernel counts for them.

v1:  MOUNT/memory/slurm[_NODE]/uid_N/job_N/step_N[/task_N]
v2:  MOUNT/SLICE/[NODE_]slurmstepd.scope/JOB/step_N/{slurm,user/task_N}, where JOB is job_N or, from 26.05, a SLUID
"""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from job_submit.node.agent.kernel_files import number, read, subdirectories

_NODE_V1, _NODE_V2 = re.compile(r"slurm(?:_(.+))?"), re.compile(r"(?:(.+)_)?slurmstepd\.scope")
_JOB = re.compile(r"job_\d+|s[0-9A-Z]{13}")
_HELD = {
    True: re.compile(rb"\ntotal_rss (\d+)\n(?:.*\n)*?total_shmem (\d+)"),
    False: re.compile(rb"\Aanon (\d+)\n(?:.*\n)*?shmem (\d+)"),
}
_CACHE = {True: re.compile(rb"\ntotal_cache (\d+)"), False: re.compile(rb"\nfile (\d+)")}


class Memory(NamedTuple):
    """In bytes."""

    # What the kernel cannot reclaim: anonymous and shared memory.
    held: int
    cache: int


@dataclass(frozen=True)
class Cgroup:
    path: str
    v1: bool

    def memory(self) -> Memory | None:
        """None once the cgroup is gone, or if it has no memory controller."""
        text = read(f"{self.path}/memory.stat")
        if not (held := _HELD[self.v1].search(text)) or not (cache := _CACHE[self.v1].search(text)):
            return None
        anonymous, shared = int(held[1]), int(held[2])
        return Memory(anonymous + shared, max(0, int(cache[1]) - shared))

    def charged(self) -> int | None:
        """With the page cache and the kernel's own memory."""
        return number(f"{self.path}/memory.{'usage_in_bytes' if self.v1 else 'current'}")

    def kernel_bytes(self) -> int:
        """Mostly the entries of files that the job has touched, which the kernel can reclaim."""
        if self.v1:
            return number(f"{self.path}/memory.kmem.usage_in_bytes") or 0
        match = re.search(rb"\nkernel (\d+)", read(f"{self.path}/memory.stat"))
        return int(match[1]) if match else 0

    def most_charged(self) -> int | None:
        """v2 has it from Linux 5.19."""
        return number(f"{self.path}/memory.{'max_usage_in_bytes' if self.v1 else 'peak'}")

    def limit(self) -> int | None:
        return number(f"{self.path}/memory.{'limit_in_bytes' if self.v1 else 'max'}")


@dataclass(frozen=True)
class JobCgroup(Cgroup):
    # On v1 it is in another hierarchy, which only jobacct_gather/cgroup fills.
    cpu_path: str

    def job_id(self) -> int | None:
        if match := re.search(r"/job_(\d+)$", self.path):
            return int(match[1])
        # No user can enter the cgroup of slurmstepd, whose title names the job.
        for step in subdirectories(self.path, "step_"):
            for pid in read(f"{step.path}/slurm/cgroup.procs").split():
                if title := re.match(rb"slurmstepd: \[(\d+)\.", read(f"/proc/{int(pid)}/cmdline")):
                    return int(title[1])
        return None

    def pids_by_step(self) -> dict[str, list[int]]:
        steps = subdirectories(self.path, "step_")
        return {step.name: _pids(step.path if self.v1 else f"{step.path}/user") for step in steps}

    def cpu_s(self) -> float | None:
        if self.v1:
            nanoseconds = number(f"{self.cpu_path}/cpuacct.usage")
            return None if nanoseconds is None else nanoseconds / 1e9
        match = re.match(rb"usage_usec (\d+)", read(f"{self.path}/cpu.stat"))
        return int(match[1]) / 1e6 if match else None

    def stalled_s(self) -> float | None:
        """For how long some task has waited for memory. v1 does not count it."""
        match = None if self.v1 else re.match(rb"some .* total=(\d+)", read(f"{self.path}/memory.pressure"))
        return int(match[1]) / 1e6 if match else None


def _pids(path: str) -> list[int]:
    found = [int(pid) for pid in read(f"{path}/cgroup.procs").split()]
    try:
        # The count of links tells a leaf for less than a listing costs.
        is_leaf = os.stat(path).st_nlink == 2  # noqa: PTH116
    except OSError:
        is_leaf = True
    return found if is_leaf else found + [pid for child in subdirectories(path) for pid in _pids(child.path)]


@dataclass(frozen=True)
class NodeCgroup(Cgroup):
    """The parent of all of a node's jobs."""

    # Slurm puts it in the path only if it was built for several nodes on a host.
    name: str | None
    cpu_path: str

    def job_entries(self) -> list[os.DirEntry[str]]:
        parents = [user.path for user in subdirectories(self.path, "uid_")] if self.v1 else [self.path]
        return [entry for parent in parents for entry in subdirectories(parent) if _JOB.fullmatch(entry.name)]

    def job_at(self, path: str) -> JobCgroup:
        return JobCgroup(path, self.v1, self.cpu_path + path.removeprefix(self.path))


def find_nodes(mount_point: str) -> list[NodeCgroup]:
    if of_v1 := subdirectories(f"{mount_point}/memory", "slurm"):
        return [
            NodeCgroup(entry.path, True, match[1], f"{mount_point}/cpuacct/{entry.name}")
            for entry in of_v1
            if (match := _NODE_V1.fullmatch(entry.name))
        ]
    return [
        NodeCgroup(entry.path, False, match[1], entry.path)
        for parent in subdirectories(mount_point)
        if parent.name.endswith(".slice")
        for entry in subdirectories(parent.path)
        if (match := _NODE_V2.fullmatch(entry.name))
    ]
