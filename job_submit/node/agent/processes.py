"""What only /proc knows of a job: its I/O, its age, its owner, and on some nodes its CPU time."""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from job_submit.node.agent.kernel_files import read

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    pid: int
    parent: int
    is_slurmstepd: bool
    # With that of the children that it has waited for.
    cpu_s: float
    started_after_boot_s: float

    @property
    def start_time(self) -> float:
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + self.started_after_boot_s


def _read_for_each(pids: Collection[int], name: str) -> dict[int, bytes]:
    """A process that ends meanwhile hands its counts to its parent, so then the others are read again."""
    found = {pid: text for pid in pids if (text := read(f"/proc/{pid}/{name}"))}
    if len(found) < len(pids):
        return {pid: text for pid in found if (text := read(f"/proc/{pid}/{name}"))}
    return found


def read_processes(pids: Collection[int]) -> list[Process]:
    """Leaves out those that have ended."""
    found = []
    for pid, text in _read_for_each(pids, "stat").items():
        # The name is the user's text, and may hold brackets and spaces.
        head, _, tail = text.rpartition(b") ")
        fields = tail.split(None, 20)
        cpu_s, started_s = sum(map(int, fields[11:15])) / _TICKS_PER_S, int(fields[19]) / _TICKS_PER_S
        found.append(Process(pid, int(fields[1]), head.endswith(b" (slurmstepd"), cpu_s, started_s))
    return found


def existing(pids: Iterable[int]) -> list[int]:
    return [pid for pid in pids if os.access(f"/proc/{pid}", os.F_OK)]


def slurmstepd_of(pids: Collection[int]) -> int | None:
    """The parent of a step's tasks. Their counts pass to it when they end, so a step's sum with it never falls."""
    parents = {each.parent for each in read_processes(pids)}
    return min((each.pid for each in read_processes(parents) if each.is_slurmstepd), default=None)


def io_bytes(pids: Collection[int]) -> tuple[int, int] | None:
    """Read and written, through any file system or pipe. None if no process could be read."""
    counts = [text.split(None, 4) for text in _read_for_each(pids, "io").values()]
    return (sum(int(each[1]) for each in counts), sum(int(each[3]) for each in counts)) if counts else None


def owner_of(pids: Iterable[int]) -> int | None:
    """Slurm's own helpers are root's, so root is never taken for the owner."""
    for pid in pids:
        if uid := int((read(f"/proc/{pid}/status").partition(b"\nUid:")[2].split(None, 1) or [b"0"])[0]):
            return uid
    return None


def allowed_cpus(pids: Iterable[int]) -> set[int]:
    cpus: set[int] = set()
    for pid in pids:
        with suppress(OSError):
            cpus |= os.sched_getaffinity(pid)
    return cpus
