"""The nodes of a simulated cluster, on which free CPUs and free memory may not lie together."""

import numpy as np
from numpy.typing import NDArray

# The nodes, and the CPUs and MiB taken on each.
Placement = tuple[NDArray[np.intp], int, int]


class Nodes:
    def __init__(self, count: int, cpus: int, memory_mib: int) -> None:
        self._cpus, self._mib = cpus // count, memory_mib // count
        self._free = np.array([[self._cpus] * count, [self._mib] * count])
        self._held: dict[int, Placement] = {}

    def place(self, job: int, nodes: int, cpus: int, mib: int) -> bool:
        """Takes the fullest nodes with room, if there are enough. A job too large for its nodes gets more of them."""
        nodes = min(self._free.shape[1], max(nodes, -(-cpus // self._cpus), -(-mib // self._mib) if self._mib else 1))
        cpus, mib = min(self._cpus, cpus // nodes), min(self._mib, mib // nodes)
        roomy = np.flatnonzero((self._free[0] >= cpus) & (self._free[1] >= mib))
        if len(roomy) < nodes:
            return False
        chosen = roomy[np.lexsort(self._free[:, roomy])[:nodes]]
        self._held[job] = (chosen, cpus, mib)
        self._free[:, chosen] -= [[cpus], [mib]]
        return True

    def release(self, job: int) -> None:
        chosen, cpus, mib = self._held.pop(job)
        self._free[:, chosen] += [[cpus], [mib]]
