"""Counts instructions and cycles on each CPU, through perf_event_open.

Counting by cgroup would slow every context switch, and Slurm makes no such cgroups on v1.
"""

import ctypes
import os
import platform
import struct
from collections.abc import Iterable, Sequence

_SYSCALL = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319}
# A type and a configuration, from linux/perf_event.h.
Event = tuple[int, int]
INSTRUCTIONS, CYCLES = (0, 1), (0, 0)
_ATTRIBUTE_BYTES = 64
_WITH_TIMES_ENABLED_AND_RUNNING = 3
_ANY_PROCESS, _NO_GROUP, _CLOSE_ON_EXEC = -1, -1, 8


def _open(event: Event, cpu: int) -> int | None:
    if (call := _SYSCALL.get(platform.machine())) is None:
        return None
    kind, config = event
    attributes = struct.pack("=IIQ16xQ24x", kind, _ATTRIBUTE_BYTES, config, _WITH_TIMES_ENABLED_AND_RUNNING)
    arguments = map(ctypes.c_long, (_ANY_PROCESS, cpu, _NO_GROUP, _CLOSE_ON_EXEC))
    descriptor: int = ctypes.CDLL(None).syscall(ctypes.c_long(call), attributes, *arguments)
    return descriptor if descriptor >= 0 else None


class _Counter:
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._last = descriptor, (0, 0, 0)
        self._total = 0.0

    def total(self) -> float | None:
        """The kernel takes turns among counters when a profiler wants more than there are, so counts are scaled."""
        now = struct.unpack("=3Q", os.read(self._descriptor, 24))
        count, enabled, running = (new - old for new, old in zip(now, self._last, strict=True))
        if not running:
            return None
        self._last = now
        self._total += float(count * enabled / running)
        return self._total


class CpuCounters:
    def __init__(self, events: Sequence[Event] = (INSTRUCTIONS, CYCLES)) -> None:
        self._counters = {
            (event, cpu): _Counter(descriptor)
            for event in events
            for cpu in range(os.sysconf("SC_NPROCESSORS_CONF"))
            if (descriptor := _open(event, cpu)) is not None
        }

    def __bool__(self) -> bool:
        return bool(self._counters)

    def totals(self, event: Event, cpus: Iterable[int]) -> dict[int, float] | None:
        """Running totals by CPU, or None unless each of them counts."""
        found = {}
        for cpu in cpus:
            if not (counter := self._counters.get((event, cpu))) or (total := counter.total()) is None:
                return None
            found[cpu] = total
        return found or None
