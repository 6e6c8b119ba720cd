"""What held each partition back while jobs waited, and how much more work it would do. docs/replay.md has the terms."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

import numpy as np
import pandas as pd
from msgspec import Struct

from feature_store.slurm.nodes import Node
from feature_store.units import HOUR
from job_submit.config.settings import Replay
from job_submit.replay.busy_periods import more_work, with_yardsticks
from job_submit.replay.inferred_nodes import equal_nodes, node_lists
from job_submit.replay.occupancy import BusyCpus, core_hours, means_between, occupancy
from job_submit.replay.placement import Rows
from job_submit.replay.scores import share
from job_submit.replay.simulator import most_in_use
from job_submit.replay.ways import LOAN, Bookings
from job_submit.replay.workers import ALONE, Workers

# Of a resource. Packing always leaves some over.
FULL = 0.85
# Less than this is no cause worth naming: waits as a share of run time, or stranded CPUs as a share of all.
SLIGHT = 0.05
# These bound the cost. Partitions share the jobs that are played by their work.
MOST_PLAYED, LEAST_PLAYED, MOST_PLACED = 5000, 1000, 50_000
_COLUMNS = [
    *("partition", "node_list", "nodes", "cpus", "gpus", "submit_time", "start_time", "end_time", "elapsed_s"),
    *("time_limit_s", "requested_memory_mib", "peak_memory_mib", "peak_trusted", "killed_at_mib", "measured"),
]


class Limit(StrEnum):
    MEMORY = "memory"
    CPUS = "cpus"
    GPUS = "gpus"
    # Both were at the most ever seen, and the nodes' sizes are not known.
    CPUS_OR_MEMORY = "cpus_or_memory"
    # Jobs waited although there was room.
    OTHER = "other"
    NONE = "none"


class PartitionFigures(Struct, frozen=True, kw_only=True):
    limit: Limit
    nodes: int
    # The same, with a node that partitions share divided by their work.
    own_nodes: float
    guessed_nodes: int
    # Of its commonest node.
    node_cpus: int
    node_mib: int
    stranded_core_hours: float
    # The share of time in which a job waited, and shares of its CPUs during that time.
    share_waiting: float
    share_busy: float
    share_stranded: float
    # With a full queue, by way: as a share of the work done as requested, and in nodes. What is unknown is left out.
    more_work: dict[str, float]
    nodes_worth: dict[str, float]
    # With loans, in seconds since that queue was submitted.
    busy_cpus: BusyCpus | None


class Bottleneck(Struct, frozen=True, kw_only=True):
    # The most work first.
    partitions: dict[str, PartitionFigures]
    stranded_core_hours: float
    # If the history has no NodeList, the number of its latest runs that were placed on nodes by a guess.
    runs_placed: int


def bottleneck_of(
    jobs: pd.DataFrame,
    by_way: Mapping[str, Bookings],
    known: Mapping[str, Node],
    settings: Replay,
    workers: Workers = ALONE,
) -> Bottleneck | None:
    """`jobs` are in order of submission. None if they booked no memory, or took no time."""
    jobs, runs_placed = jobs[_COLUMNS], 0
    if not (jobs.node_list != "").any():
        jobs = jobs.iloc[-MOST_PLACED:]
        by_way = {way: Bookings._make(column[-MOST_PLACED:] for column in each) for way, each in by_way.items()}
        runs_placed = len(jobs)
    if not ((jobs.requested_memory_mib > 0) & (jobs.elapsed_s > 0)).any():
        return None
    if runs_placed:
        known = known or equal_nodes(jobs, settings)
        jobs = jobs.assign(node_list=node_lists(jobs, known))
    used = occupancy(jobs, known)
    work = (jobs.elapsed_s * jobs.cpus).groupby(jobs.partition).sum().sort_values(ascending=False, kind="stable")
    work_of = {str(name): float(seconds) for name, seconds in work.items() if seconds}
    ways, rows_of, partitions = with_yardsticks(jobs, by_way), jobs.groupby("partition").indices, {}
    for name, its_work in work_of.items():
        nodes = [node for node in used.nodes.values() if name in node.partitions]
        if nodes and core_hours(steps := used.by_partition[name], "stranded") is not None:
            own_nodes = sum(its_work / sum(work_of.get(each, 0) for each in node.partitions) for node in nodes)
            most_jobs = max(LEAST_PLAYED, round(MOST_PLAYED * its_work / work.sum()))
            partitions[name] = _figures(
                jobs, ways, np.asarray(rows_of[name]), steps, nodes, own_nodes, most_jobs, workers
            )
    if not partitions:
        return None
    stranded = core_hours(used.whole, "stranded") or 0
    return Bottleneck(partitions=partitions, stranded_core_hours=stranded, runs_placed=runs_placed)


def _figures(
    jobs: pd.DataFrame,
    ways: Mapping[str, Bookings],
    rows: Rows,
    steps: pd.DataFrame,
    nodes: Sequence[Node],
    own_nodes: float,
    most_jobs: int,
    workers: Workers,
) -> PartitionFigures:
    own, steps = jobs.iloc[rows], steps.assign(waited=steps.waiting > 0)
    waiting_s = steps.seconds * steps.waited
    busy, stranded = (share(steps[column] @ waiting_s, steps.cpus @ waiting_s) for column in ("busy", "stranded"))
    # For how long each job ran while another waited.
    ends = np.maximum(own.end_time, own.start_time + 1)
    overlap_s = means_between(steps, "waited", own.start_time, ends) * own.elapsed_s.to_numpy()
    gpus, guessed = most_in_use(own, own.gpus), sum(node.guessed for node in nodes)
    booked_mib = (own.requested_memory_mib.fillna(0) * own.nodes) @ overlap_s
    limit = _limit(
        waits=share((own.start_time - own.submit_time).clip(lower=0).sum(), own.elapsed_s.sum()),
        busy=busy,
        stranded=stranded,
        gpus_busy=share(own.gpus @ overlap_s, gpus * waiting_s.sum()) if (own.gpus > 0).mean() > 0.5 else 0,
        may_be_memory=bool(guessed) and booked_mib >= FULL * sum(node.memory_mib for node in nodes) * waiting_s.sum(),
    )
    gains, plot = dict[str, float](), None
    if (own.measured & own.peak_trusted).any():
        if limit is not Limit.NONE:
            rows = rows[(overlap_s > 0) | (own.start_time > own.submit_time)]
        # Before its first loan a replay has no model, but a site would begin with one.
        if LOAN in ways:
            rows = rows[ways[LOAN].lent[rows].argmax() if len(rows) else 0 :]
        gains, plot = more_work(jobs, ways, rows, nodes, gpus, most_jobs, workers)
    commonest = max(set(nodes), key=lambda node: (nodes.count(node), node.memory_mib, node.cpus))
    return PartitionFigures(
        limit=limit,
        nodes=len(nodes),
        own_nodes=own_nodes,
        guessed_nodes=guessed,
        node_cpus=commonest.cpus,
        node_mib=commonest.memory_mib,
        stranded_core_hours=float(steps.stranded @ waiting_s) / HOUR,
        share_waiting=share(waiting_s.sum(), steps.seconds.sum()),
        share_busy=busy,
        share_stranded=stranded,
        more_work=gains,
        nodes_worth={way: gain * own_nodes for way, gain in gains.items()},
        busy_cpus=plot,
    )


def _limit(waits: float, busy: float, stranded: float, gpus_busy: float, may_be_memory: bool) -> Limit:
    if waits < SLIGHT:
        return Limit.NONE
    if gpus_busy >= FULL:
        return Limit.GPUS
    if stranded >= max(SLIGHT, 1 - busy - stranded):
        return Limit.MEMORY
    if busy >= FULL:
        return Limit.CPUS_OR_MEMORY if may_be_memory else Limit.CPUS
    return Limit.OTHER
