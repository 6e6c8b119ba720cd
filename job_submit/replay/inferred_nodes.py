"""Nodes for a history that names none, and the ones on which its runs may have been."""

import heapq
from collections.abc import Mapping
from math import ceil

import numpy as np
import pandas as pd

from feature_store.slurm.nodes import Node
from job_submit.config.settings import Replay
from job_submit.replay.nodes import assumed_node_mib
from job_submit.replay.simulator import most_in_use, simulated_cluster


def equal_nodes(jobs: pd.DataFrame, settings: Replay) -> dict[str, Node]:
    """They share the simulated cluster's CPUs and memory, and every partition has them all."""
    cpus, _, count = simulated_cluster(jobs, settings, None)
    mib = settings.memory or most_in_use(jobs, jobs.requested_memory_mib.fillna(0) * jobs.nodes)
    # A few jobs may have had special nodes.
    largest_mib = jobs.requested_memory_mib.quantile(0.99, "higher")
    widest = (jobs.cpus / jobs.nodes).quantile(0.99, "higher")
    if not count:
        count = max(int(jobs.nodes.max()), int(mib // (settings.max_memory or assumed_node_mib(largest_mib))))
    guessed_mib = settings.max_memory or 1024 * ceil(max(mib / count, largest_mib) / 1024)
    size = Node(
        cpus=ceil(cpus / count if settings.cpus else max(cpus / count, widest)),
        memory_mib=ceil(mib / count) if settings.memory else guessed_mib,
        partitions=tuple(sorted(jobs.partition.unique())),
        guessed=not (settings.cpus and settings.memory and settings.nodes),
    )
    return {f"n{number}": size for number in range(count)}


def node_lists(jobs: pd.DataFrame, nodes: Mapping[str, Node]) -> list[str]:
    """Each run starts when it really did, on the first nodes of its partition with room, or else the emptiest."""
    names, sizes = list(nodes), list(nodes.values())
    free_cpus, free_mib = np.array([(size.cpus, size.memory_mib) for size in sizes], float).T.copy()
    members = {name: np.flatnonzero([name in size.partitions for size in sizes]) for name in jobs.partition.unique()}
    runs = jobs.assign(cpus=jobs.cpus / jobs.nodes, mib=jobs.requested_memory_mib.fillna(0), row=range(len(jobs)))
    columns = ["row", "start_time", "end_time", "partition", "nodes", "cpus", "mib"]
    in_order = runs.sort_values("start_time", kind="stable")[columns].itertuples(index=False, name=None)
    lists = [""] * len(jobs)
    running: list[tuple[int, int, np.ndarray, float, float]] = []
    for row, start, end, partition, count, cpus, mib in in_order:
        while running and running[0][0] <= start:
            _, _, left, its_cpus, its_mib = heapq.heappop(running)
            free_cpus[left] += its_cpus
            free_mib[left] += its_mib
        usable = members[partition]
        chosen = usable[(free_cpus[usable] >= cpus) & (free_mib[usable] >= mib)][:count]
        if len(chosen) < count:
            chosen = usable[np.argsort(-free_mib[usable], kind="stable")[:count]]
        free_cpus[chosen] -= cpus
        free_mib[chosen] -= mib
        heapq.heappush(running, (end, row, chosen, cpus, mib))
        lists[row] = ",".join(names[at] for at in chosen)
    return lists
