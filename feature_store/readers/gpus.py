"""A job's GPUs and their use. Slurm measures it from 23.02, given NVML or RSMI."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from feature_store.readers.peaks import (
    LIFELONG_STEPS,
    SAMPLES_NEEDED,
    Placement,
    Step,
    measured_every_node,
    peak_together,
)

# A site may shorten a slice's type, a100_3g.20gb, to a100_3g. A GPU has seven parts, so a100_80g is a whole one.
_MIG_TYPE = re.compile(r"(?<!\d)[1-7]g(?!i?b)|mig|slice", re.IGNORECASE)
# Many tasks may each count the same GPU, but more than this is a counter that wrapped.
MAX_PERCENT = 2**30


class Gpus(NamedTuple):
    number: int = 0
    # Slurm cannot measure MIG slices, and reports zeros for them.
    are_slices: bool = False


def gpus_in(counts: Mapping[str, int]) -> Gpus:
    """From an allocation's TRES. A site may track gres/gpu, the types such as gres/gpu:a100, or both."""
    by_type = {name: count for name, count in counts.items() if name.startswith("gres/gpu:") and count}
    return Gpus(number=counts.get("gres/gpu") or sum(by_type.values()), are_slices=any(map(_MIG_TYPE.search, by_type)))


def gpu_use(
    gpus: Gpus, steps: Sequence[Step], placed: Placement, nodes: int, elapsed_s: int, sample_interval_s: int
) -> tuple[float | None, float | None]:
    """Utilisation and peak memory, as in Run. Each is None where a low figure could come from a gap in measuring."""
    long_enough = SAMPLES_NEEDED * sample_interval_s
    steps = [step for step in steps if step.name != "extern" or step.gpu_percent or step.gpu_memory_mib]
    numbered = [step for step in steps if step.name not in LIFELONG_STEPS]
    lasting = [step for step in numbered if step.elapsed_s >= long_enough]
    briefly_s = sum(step.elapsed_s for step in numbered if step.elapsed_s < long_enough)
    if gpus.are_slices or elapsed_s < max(1, long_enough, 2 * briefly_s):
        return None, None
    if not measured_every_node(placed, nodes, elapsed_s, long_enough):
        return None, None

    def is_known(figure: str) -> bool:
        known = [getattr(step, figure) is not None for step in lasting or steps]
        return all(known) if lasting else any(known)

    busy_s = sum((step.gpu_percent or 0) / 100 * step.elapsed_s for step in steps)
    has_percent = is_known("gpu_percent") and all((step.gpu_percent or 0) < MAX_PERCENT for step in steps)
    return (
        min(1.0, busy_s / elapsed_s / gpus.number) if has_percent else None,
        peak_together(steps, elapsed_s, lambda step: step.gpu_memory_mib or 0) if is_known("gpu_memory_mib") else None,
    )
