"""Busy, stranded and idle CPUs over time. Replays and reports both work from this; docs/reports.md has the terms."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from feature_store.slurm.nodes import Node, is_stranding
from feature_store.units import HOUR
from job_submit.replay.placement import Rows, rows_by_node, with_guesses

# A history with more submissions, starts and ends than this is sampled, most densely where they are.
MOST_STEPS = 10_000
PLOT_STEPS = 120
Values = NDArray[np.float64]


class Occupancy(NamedTuple):
    """Each frame has a row for each step of time, indexed by its start.

    `busy`, `stranded` and `idle` CPUs add up to `cpus`. Of the busy ones, `extra` ran in freed memory. `waiting` counts
    jobs, and `seconds` is the step's length. `stranded` and `extra` are NaN where no run names its nodes.
    """

    whole: pd.DataFrame
    # A node in several partitions counts in each, with all of its jobs.
    by_partition: dict[str, pd.DataFrame]
    nodes: dict[str, Node]
    # As positions in the runs.
    rows_by_node: dict[str, Rows]
    # Of the runs, those that name their nodes.
    share_placed: float


class BusyCpus(Struct, frozen=True, kw_only=True):
    """For the plot: shares of all CPUs, as means over equal steps."""

    start: float
    end: float
    with_slurmfit: list[float]
    without: list[float]


class _Steps:
    """Cuts time at the runs' own moments, and takes each step to be as its middle is."""

    def __init__(self, runs: pd.DataFrame, since: float, until: float) -> None:
        moments = runs[["submit_time", "start_time", "end_time"]].to_numpy().T
        cuts = np.unique(np.clip(moments, since, until))
        self.edges = np.unique(np.append(cuts[:: -(-len(cuts) // MOST_STEPS)], cuts[-1]))
        self.count = len(self.edges) - 1
        submitted, self.started, self.ended = np.searchsorted((self.edges[:-1] + self.edges[1:]) / 2, moments)
        self._submitted = np.minimum(submitted, self.started)

    def running(self, rows: Rows, amounts: Values) -> Values:
        return self._total(self.started[rows], self.ended[rows], amounts[rows])

    def waiting(self, rows: Rows, amounts: Values) -> Values:
        return self._total(self._submitted[rows], self.started[rows], amounts[rows])

    def _total(self, first: Rows, after: Rows, amounts: Values) -> Values:
        changes = np.bincount(np.append(first, after), np.append(amounts, -amounts), self.count + 1)
        return changes.cumsum(dtype=float)[:-1]


def occupancy(
    runs: pd.DataFrame,
    known: Mapping[str, Node],
    booked_mib: ArrayLike | None = None,
    since: float = 0,
    until: float = np.inf,
) -> Occupancy:
    """`runs` has at least one row, with the columns of Run. Without `booked_mib`, each booked its own request."""
    asked = np.floor(runs.requested_memory_mib.fillna(0).to_numpy(float))
    booked = asked if booked_mib is None else np.floor(np.nan_to_num(np.asarray(booked_mib, float)))
    steps, by_node, ones = _Steps(runs, since, until), rows_by_node(runs), np.ones(len(runs))
    nodes, cpus = with_guesses(known, runs, booked, by_node), (runs.cpus / runs.nodes).to_numpy(float)
    queues = {str(name): np.asarray(rows) for name, rows in runs.groupby("partition").indices.items()}
    waiting = {name: steps.waiting(rows, ones) for name, rows in queues.items()}
    waiting_mib = {name: steps.waiting(rows, booked) / np.maximum(1, waiting[name]) for name, rows in queues.items()}

    # By the partitions that share them: the nodes' CPUs, and those that were busy, stranded and extra.
    sums: defaultdict[tuple[str, ...], Values] = defaultdict(lambda: np.zeros((4, steps.count)))
    placed = np.zeros(len(runs), bool)
    for name, node in nodes.items():
        total = sums[node.partitions]
        total[0] += node.cpus
        if (rows := by_node.get(name)) is None:
            continue
        placed[rows], busy = True, steps.running(rows, cpus)
        wanted_mib = np.max([waiting_mib[each] for each in node.partitions], axis=0)
        total[1] += busy
        total[2] += (node.cpus - busy).clip(0) * is_stranding(node, steps.running(rows, booked), wanted_mib)
        if (booked[rows] < asked[rows]).any():
            total[3] += _in_freed_memory(steps, node, rows, asked, booked, cpus)
    for name, rows in queues.items():
        sums[name,][1] += steps.running(rows[~placed[rows]], runs.cpus.to_numpy(float))

    def frame(partitions: Iterable[str]) -> pd.DataFrame:
        names = set(partitions)
        size, busy, stranded, extra = np.sum([each for key, each in sums.items() if names.intersection(key)], axis=0)
        size = np.maximum(size, busy.max(initial=0))
        columns = {"seconds": np.diff(steps.edges), "cpus": size, "busy": busy, "stranded": stranded}
        columns |= {"idle": (size - busy - stranded).clip(0), "extra": extra}
        table = pd.DataFrame(columns, steps.edges[:-1]).assign(waiting=sum(waiting[name] for name in names))
        is_placed = any(placed[queues[name]].any() for name in names)
        return table if is_placed else table.assign(stranded=np.nan, extra=np.nan)

    return Occupancy(frame(queues), {name: frame([name]) for name in queues}, nodes, by_node, float(placed.mean()))


def _in_freed_memory(steps: _Steps, node: Node, rows: Rows, asked: Values, booked: Values, cpus: Values) -> Values:
    """At each step the node is filled again with the jobs' own requests, oldest first. These CPUs are left over."""
    # A node that has held more than its size is not as small as that.
    size_mib = max(node.memory_mib, steps.running(rows, booked).max(initial=0))
    overfull = np.append(0, np.cumsum(steps.running(rows, asked) > size_mib))
    rows = rows[overfull[steps.ended[rows]] > overfull[steps.started[rows]]]
    room_mib, extra = np.full(steps.count, float(size_mib)), np.zeros(steps.count)
    columns = (steps.started[rows], steps.ended[rows], asked[rows].clip(max=size_mib), cpus[rows])
    for first, after, request_mib, its_cpus in zip(*(column.tolist() for column in columns), strict=True):
        room, left_over = room_mib[first:after], extra[first:after]
        fits = room >= request_mib
        np.subtract(room, request_mib, room, where=fits)
        np.add(left_over, its_cpus, left_over, where=~fits)
    return extra


def core_hours(frame: pd.DataFrame, column: str) -> float | None:
    """None is unknown."""
    total = float(frame[column] @ frame.seconds) / HOUR
    return None if np.isnan(total) else total


def means_between(frame: pd.DataFrame, column: str, starts: ArrayLike, ends: ArrayLike) -> Values:
    """The column's mean over each span of time."""
    edges = np.append(frame.index, frame.index[-1] + frame.seconds.iloc[-1])
    so_far = np.append(0, np.cumsum((frame[column] * frame.seconds).to_numpy()))
    first, last = np.asarray(starts, float), np.asarray(ends, float)
    means: Values = (np.interp(last, edges, so_far) - np.interp(first, edges, so_far)) / (last - first)
    return means
