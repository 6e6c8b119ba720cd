"""A few memory sizes, learnt from history, to which caps are rounded up so that jobs pack evenly."""

import numpy as np
from msgspec import Struct

from feature_store.resource import MEMORY
from job_submit.config.settings import Memory
from job_submit.policy.budget import KILL_PRICE
from job_submit.policy.pricing import best_memory_cap
from trainer.features.inputs import Floats
from trainer.model.curve import Curve
from trainer.training.held_out import HeldOut

_MOST_CANDIDATES = 200


class SizeClasses(Struct, frozen=True):
    mib: tuple[int, ...] = ()


def size_classes_for(jobs: HeldOut, memory: Memory, node_mib: float | None) -> SizeClasses:
    """From the caps that a model's held-out jobs would get at the usual prices."""
    jobs = jobs[~np.isnan(jobs["peak"])] if memory.size_classes else jobs[:0]
    shares = np.array(
        [
            best_memory_cap(Curve(job["ladder"][MEMORY], job["chances"][MEMORY]), lowest, 1 + 2 * KILL_PRICE)
            for job, lowest in zip(
                jobs, np.maximum(memory.floor / jobs["request_mib"], 1 - memory.max_cut), strict=True
            )
        ],
        np.float32,
    )
    caps_mib, seconds = (shares * jobs["request_mib"])[shares < 1], jobs["elapsed_s"][shares < 1]
    return SizeClasses(learn_size_classes(caps_mib, seconds, memory.size_classes, node_mib))


def learn_size_classes(caps_mib: Floats, seconds: Floats, count: int, node_mib: float | None) -> tuple[int, ...]:
    """Adaptive bins of the caps that recent jobs would get, each ending at a whole fraction of a node.

    Bins are split one at a time, wherever rounding up would waste the fewest memory-seconds. A cap of more than half
    a node is left out, since rounding it would undo it.
    """
    if not count or not node_mib or not (shared := caps_mib <= node_mib // 2).any():
        return ()
    caps_mib, seconds = caps_mib[shared], seconds[shared].astype(float)
    edges = np.unique(node_mib // np.geomspace(2, max(2, node_mib // caps_mib.min()), _MOST_CANDIDATES).round())
    held_s = np.bincount(edges.searchsorted(caps_mib), seconds, len(edges))

    def rounded_total(classes: set[float]) -> float:
        ordered = np.array([*sorted(classes), node_mib])
        return float(held_s @ ordered[ordered.searchsorted(edges)])

    classes = {edges[edges.searchsorted(caps_mib.max())]}
    for _ in range(count - 1):
        classes.add(min(edges[held_s > 0], key=lambda edge: rounded_total(classes | {edge}), default=max(classes)))
    return tuple(sorted(map(int, classes)))
