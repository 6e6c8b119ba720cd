"""How much more work a partition would do with a full queue, under each way of booking memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import ceil

import numpy as np
import pandas as pd

from feature_store.slurm.nodes import Node
from job_submit.policy.loan import LARGEST_LOAN
from job_submit.replay.full_queue import Task, Throughput, play
from job_submit.replay.nodes import Demand
from job_submit.replay.occupancy import PLOT_STEPS, BusyCpus
from job_submit.replay.placement import Rows
from job_submit.replay.ways import LOAN, Bookings
from job_submit.replay.workers import ALONE, Advance, Workers

AS_REQUESTED, EXACT_PEAKS = "as_requested", "exact_peaks"
# A larger partition is played as a sample of its nodes.
MOST_NODES = 8
# Few jobs are repeated until they would fill the nodes' CPUs this many times, since a short queue is soon not full.
LEAST_FILLS = 10


def with_yardsticks(jobs: pd.DataFrame, by_way: Mapping[str, Bookings]) -> dict[str, Bookings]:
    asked, never = jobs.requested_memory_mib.fillna(0).to_numpy(), np.zeros(len(jobs), bool)
    exact = np.where(jobs.peak_trusted & jobs.killed_at_mib.isna(), np.fmin(jobs.peak_memory_mib, asked), asked)
    return {AS_REQUESTED: Bookings(asked, never, never), **by_way, EXACT_PEAKS: Bookings(exact, never, never)}


def throughputs(
    jobs: pd.DataFrame,
    by_way: Mapping[str, Bookings],
    rows: Rows,
    nodes: Sequence[Node],
    gpus: float = np.inf,
    workers: Workers = ALONE,
) -> dict[str, Throughput]:
    """With the jobs at these positions queued at once. Each must fit on one of the nodes, and keeps its time limit."""
    queued = jobs.iloc[rows]
    asked = queued.requested_memory_mib.fillna(0).tolist()
    cpus = np.ceil(queued.cpus / queued.nodes).astype(int).tolist()
    peaks = queued.killed_at_mib.where(queued.killed_at_mib > 0, queued.peak_memory_mib).fillna(0).tolist()
    limits_s = np.fmax(queued.time_limit_s, queued.elapsed_s).astype(int).tolist()
    shapes = list(zip(asked, cpus, peaks, queued.elapsed_s, limits_s, queued.gpus // queued.nodes, strict=True))
    # The replay may have taken the nodes to be larger, and so lent more than would be lent on these.
    sizes = np.sort([node.memory_mib for node in nodes])
    least_mib = asked - LARGEST_LOAN * sizes[sizes.searchsorted(asked)]

    def tasks(bookings: Bookings) -> list[Task]:
        mibs, lents, reruns = (column[rows] for column in bookings)
        given = zip(np.maximum(mibs, least_mib * lents).tolist(), lents.tolist(), reruns.tolist(), strict=True)
        return [
            Task(Demand(width, mib, own if lent else mib, peak, run_s), limit_s, its_gpus, own if rerun else None)
            for (own, width, peak, run_s, limit_s, its_gpus), (mib, lent, rerun) in zip(shapes, given, strict=True)
        ]

    queues = [tasks(bookings) for bookings in by_way.values()]
    played = workers.map("Playing full queues", len(queues), partial(_play, nodes, gpus), queues)
    return dict(zip(by_way, played, strict=True))


def _play(nodes: Sequence[Node], gpus: float, tasks: list[Task], advance: Advance) -> Throughput:
    played = play(tasks, nodes, gpus)
    advance(1)
    return played


def more_work(
    jobs: pd.DataFrame,
    by_way: Mapping[str, Bookings],
    rows: Rows,
    nodes: Sequence[Node],
    gpus: float,
    most_jobs: int,
    workers: Workers,
) -> tuple[dict[str, float], BusyCpus | None]:
    """As shares of the work done as requested, and as a plot for loans. From samples of these jobs and nodes."""
    ordered, count = sorted(nodes, key=lambda node: (node.memory_mib, node.cpus)), min(len(nodes), MOST_NODES)
    sample = [ordered[(2 * at + 1) * len(ordered) // (2 * count)] for at in range(count)]
    asked, cpus = by_way[AS_REQUESTED].mib[rows], (jobs.cpus / jobs.nodes).to_numpy()
    fits = np.any([(asked <= node.memory_mib) & (cpus[rows] <= node.cpus) for node in set(sample)], axis=0)
    if not len(rows := rows[fits & (jobs.elapsed_s.to_numpy()[rows] > 0)]):
        return {}, None
    # A job on several nodes counts as one job for each.
    parts = jobs.nodes.to_numpy()[rows].cumsum()
    rows = rows[parts.searchsorted(np.linspace(0, parts[-1], min(most_jobs, parts[-1]), endpoint=False), "right")]
    repeats = ceil(LEAST_FILLS * sum(node.cpus for node in sample) / cpus[rows].sum())
    rows = np.tile(rows, repeats)[:most_jobs]
    sample_gpus = max(gpus * count / len(nodes), jobs.gpus.to_numpy()[rows].max())
    played = throughputs(jobs, by_way, rows, sample, sample_gpus, workers)
    base, all_cpus = played.pop(AS_REQUESTED), sum(node.cpus for node in sample)
    plot = _for_plot(played[LOAN], base, all_cpus) if LOAN in played else None
    return {way: each.busy_cpus / base.busy_cpus - 1 for way, each in played.items()}, plot


def _for_plot(with_loans: Throughput, as_requested: Throughput, all_cpus: int) -> BusyCpus:
    """For as long as a job waited to start as requested."""
    end = max(run.start for run in as_requested.runs) or as_requested.all_done_s

    def shares(side: Throughput) -> list[float]:
        starts, ends, runs_s, cpus, _ = np.array(side.runs, float).T
        done = ((np.linspace(0, end, PLOT_STEPS + 1)[:, None] - starts) / (ends - starts)).clip(0, 1) @ (cpus * runs_s)
        return [round(work * PLOT_STEPS / end / all_cpus, 3) for work in np.diff(done).tolist()]

    return BusyCpus(start=0, end=end, with_slurmfit=shares(with_loans), without=shares(as_requested))
