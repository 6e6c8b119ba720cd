"""Advice on idle GPUs, from the family's recent runs. No request for GPUs is ever rewritten."""

import re
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from feature_store.records import Run

# One of sbatch's options, whose last number counts GPUs of one type.
_OPTION = re.compile(r"(--(?:gres=gpu:|gpus=|gpus-per-node=|gpus-per-task=)(?:[\w.-]{1,40}:)?)(\d{1,6})", re.ASCII)


class GpuAdvice(NamedTuple):
    requested: int
    # The most that a recent run kept busy, and the most memory that one held. None if accounting has no figure.
    used: float | None
    memory_mib: int | None
    sbatch: list[str]


def gpu_advice(option: str, nodes: int, tasks: int, family: Sequence[Run]) -> GpuAdvice:
    """A job that names no GPUs is taken to want as many as the family's last run had."""
    stated = _OPTION.fullmatch(option)
    each = tasks if "per-task" in option else 1 if option.startswith("--gpus=") else nodes
    requested = int(stated[2]) * each if stated else family[0].gpus if family else 0
    # A run that ended early may not have reached its GPU work.
    completed = [run for run in family if requested and run.state == "COMPLETED"]
    used = max((run.gpu_utilisation * run.gpus for run in completed if run.gpu_utilisation is not None), default=None)
    memory_mib = max((ceil(run.gpu_memory_mib) for run in completed if run.gpu_memory_mib is not None), default=None)
    lines = []
    # With several tasks or nodes, only the owner can tell which count to lower.
    if stated and used is not None and nodes == tasks == 1 and (enough := max(1, ceil(used))) <= requested / 2:
        lines.append(f"#SBATCH {stated[1]}{enough}")
    return GpuAdvice(
        requested=requested, used=used and round(min(used, requested), 2), memory_mib=memory_mib, sbatch=lines
    )
