"""How busy a job keeps NVIDIA GPUs, from NVML."""

# The library has no type annotations.
# mypy: disable-error-code="import-untyped"

from collections.abc import Sequence, Set
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml


class Gpu(NamedTuple):
    # A share of the time. MIG hides it.
    busy: float | None
    bytes_by_pid: dict[int, int | None]


class Gpus:
    def __init__(self) -> None:
        self._count = 0
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._count = pynvml.nvmlDeviceGetCount()

    def __bool__(self) -> bool:
        return bool(self._count)

    def read(self) -> list[Gpu | None]:
        """None is a GPU that fails."""
        gpus: list[Gpu | None] = [None] * self._count
        for index in range(self._count):
            with suppress(pynvml.NVMLError):
                gpus[index] = _read(pynvml.nvmlDeviceGetHandleByIndex(index))
        return gpus


def _read(handle: Any) -> Gpu:
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    processes += pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
    busy = None
    with suppress(pynvml.NVMLError):
        processes += pynvml.nvmlDeviceGetMPSComputeRunningProcesses(handle)
    with suppress(pynvml.NVMLError):
        busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    return Gpu(busy, {each.pid: each.usedGpuMemory for each in processes})


def use_by(pids: Set[int], gpus: Sequence[Gpu | None]) -> tuple[float | None, float | None]:
    """How many GPUs these processes keep busy, and the bytes that they hold. A shared GPU's work can't be divided."""
    used = [gpu for gpu in gpus if gpu and not pids.isdisjoint(gpu.bytes_by_pid)]
    # A job that is seen on no other GPU may be on the one that fails.
    if not used and (not gpus or None in gpus):
        return None, None
    busy = [gpu.busy if gpu.bytes_by_pid.keys() <= pids else None for gpu in used]
    held = [size for gpu in used for pid, size in gpu.bytes_by_pid.items() if pid in pids]
    return _sum_if_known(busy), _sum_if_known(held)


def _sum_if_known(values: Sequence[float | None]) -> float | None:
    return None if None in values else sum(value or 0.0 for value in values)
