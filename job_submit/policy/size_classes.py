"""A few memory sizes, learnt from history, to which caps are rounded up so that jobs pack evenly."""

import numpy as np

from trainer.features.inputs import Floats

_MOST_CANDIDATES = 200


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
