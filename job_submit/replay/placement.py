"""Which runs were on which node, and what the history shows of nodes whose size is not known."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace
from numpy.typing import NDArray

from feature_store.readers.node_lists import node_names
from feature_store.slurm.nodes import Node

Rows = NDArray[np.intp]


def rows_by_node(runs: pd.DataFrame) -> dict[str, Rows]:
    """Positions in `runs`, in the order in which they started. A run with no whole NodeList is on no node."""
    found: defaultdict[str, list[Rows]] = defaultdict(list)
    lists: dict[Any, Any] = runs.groupby(["node_list", "nodes"], sort=False).indices
    for (text, count), rows in lists.items():
        for name in node_names(text, int(count)) or ():
            found[name].append(rows)
    starts = runs.start_time.to_numpy()
    joined = {name: np.sort(np.concatenate(parts)) for name, parts in found.items()}
    return {name: rows[np.argsort(starts[rows], kind="stable")] for name, rows in joined.items()}


def with_guesses(
    known: Mapping[str, Node], runs: pd.DataFrame, booked_mib: NDArray[np.float64], by_node: Mapping[str, Rows]
) -> dict[str, Node]:
    """The nodes of the partitions that the runs used. Sizes of which no node was used are another cluster's."""
    if by_node and known.keys().isdisjoint(by_node):
        known = {}
    codes, names = pd.factorize(runs.partition)
    used = {node: {str(names[code]) for code in np.unique(codes[rows])} for node, rows in by_node.items()}
    times = runs[["end_time", "start_time"]].to_numpy()
    sizes = np.column_stack([runs.cpus / runs.nodes, booked_mib])
    # A node that memory fills never shows all of its CPUs, so nodes that are named and used alike share one guess.
    kinds = {node: (re.sub(r"\d+", "", node), *sorted(used[node])) for node in by_node if node not in known}
    most: defaultdict[tuple[str, ...], NDArray[np.float64]] = defaultdict(lambda: np.ones(2))
    for node, kind in kinds.items():
        rows = by_node[node]
        changes = np.concatenate([-sizes[rows], sizes[rows]])[np.argsort(times[rows].T.ravel(), kind="stable")]
        most[kind] = np.maximum(most[kind], changes.cumsum(axis=0).max(axis=0))
    nodes = {node: Node(round(most[kind][0]), round(most[kind][1]), kind[1:], True) for node, kind in kinds.items()}
    in_use = set(names)
    for node, size in known.items():
        if partitions := in_use.intersection(size.partitions) | used.get(node, set()):
            nodes[node] = replace(size, partitions=tuple(sorted(partitions)))
    return nodes
