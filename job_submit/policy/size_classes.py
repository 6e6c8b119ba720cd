"""A few memory sizes, learnt from history, to which caps are rounded up so that jobs pack evenly."""

import numpy as np

from trainer.inputs import Floats

_ROUNDS = 20


def learn_size_classes(peaks_mib: Floats, count: int, node_mib: float | None) -> tuple[int, ...]:
    """Groups peaks by k-means on a log scale. A class is the least whole fraction of a node that holds a group."""
    if not count or not node_mib or not len(peaks_mib):
        return ()
    peaks = np.log(np.sort(peaks_mib), dtype=float)
    centres = np.linspace(np.quantile(peaks, 0.05), np.quantile(peaks, 0.95), count)
    for _ in range(_ROUNDS):
        groups = [
            group for group in np.split(peaks, peaks.searchsorted((centres[1:] + centres[:-1]) / 2)) if len(group)
        ]
        centres = np.array([group.mean() for group in groups])
    return tuple(sorted({int(node_mib / max(1, node_mib // max(1, round(np.exp(group[-1]))))) for group in groups}))
