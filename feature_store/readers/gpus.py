"""A job's GPUs and their use. Slurm measures it from 23.02, given NVML or RSMI."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from feature_store.readers.peaks import LIFELONG_STEPS, SAMPLES_NEEDED, Step, peak_together

# A slice of a GPU has a type such as a100_3g.20gb.
_MIG_TYPE = re.compile(r"\dg\.\d+gb")


class Gpus(NamedTuple):
    number: int = 0
    # Slurm cannot measure MIG slices, and reports zeros for them.
    are_slices: bool = False


def gpus_in(counts: Mapping[str, int]) -> Gpus:
    """From an allocation's TRES. A site may track gres/gpu, the types such as gres/gpu:a100, or both."""
    by_type = {name: count for name, count in counts.items() if name.startswith("gres/gpu:") and count}
    return Gpus(number=counts.get("gres/gpu") or sum(by_type.values()), are_slices=any(map(_MIG_TYPE.search, by_type)))


def gpu_use(
    gpus: Gpus, steps: Sequence[Step], nodes: int, elapsed_s: int, sample_interval_s: int
) -> tuple[float | None, float | None]:
    """Utilisation and peak memory, as in Run. Each is None where a low figure could come from a gap in measuring."""
    long_enough = SAMPLES_NEEDED * sample_interval_s
    steps = [step for step in steps if step.name != "extern" or step.gpu_percent or step.gpu_memory_mib]
    numbered = [step for step in steps if step.name not in LIFELONG_STEPS]
    lasting = [step for step in numbered if step.elapsed_s >= long_enough]
    briefly_s = sum(step.elapsed_s for step in numbered if step.elapsed_s < long_enough)
    # The batch step measures the first node only.
    if gpus.are_slices or elapsed_s < max(1, long_enough, 2 * briefly_s) or (nodes > 1 and not numbered):
        return None, None

    def is_known(figure: str) -> bool:
        known = [getattr(step, figure) is not None for step in lasting or steps]
        return all(known) if lasting else any(known)

    busy_s = sum((step.gpu_percent or 0) / 100 * step.elapsed_s for step in steps)
    return (
        min(1.0, busy_s / elapsed_s / gpus.number) if is_known("gpu_percent") else None,
        peak_together(steps, elapsed_s, lambda step: step.gpu_memory_mib or 0) if is_known("gpu_memory_mib") else None,
    )
