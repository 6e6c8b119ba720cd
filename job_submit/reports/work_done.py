"""The work that a live cluster did, and how much of it ran only because of slurmfit."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from msgspec import Struct
from numpy.typing import NDArray

from feature_store.slurm.nodes import Node
from feature_store.units import DAY, HOUR
from job_submit.config.settings import Reporting
from job_submit.replay.occupancy import PLOT_STEPS, BusyCpus, core_hours, means_between, occupancy
from job_submit.replay.placement import Rows
from job_submit.reports.trial import TrialResult, TrialSpan, trial_result

# A span of so many days is plotted by the day, since shorter steps would mostly show the nights.
PLOT_DAYS = 14


class WorkDone(Struct, frozen=True, kw_only=True):
    """Figures are core-hours. None is unknown, since no run names its nodes."""

    # Each has busy, stranded, idle and extra.
    whole: dict[str, float | None]
    by_partition: dict[str, dict[str, float | None]]
    # To pauses and reruns, and `extra` less that.
    lost: float
    gained: float | None
    # Started by backfill in gaps too short for their own limits. Some may be `extra` too.
    backfilled: float
    # What `gained` and `backfilled` are worth, at report.core_hour_price.
    money: float | None
    backfilled_money: float | None
    currency: str
    nodes_guessed: int
    share_placed: float
    busy_cpus: BusyCpus
    trial: TrialResult | None


def work_done(
    runs: pd.DataFrame,
    jobs: pd.DataFrame,
    nodes: Mapping[str, Node],
    span: tuple[float, float],
    trial: TrialSpan | None,
    settings: Reporting,
) -> WorkDone | None:
    """`runs` are as `live.read_placed_runs` gives them, and `jobs` are the same as `live.read_jobs` does."""
    if runs.empty or (found := occupancy(runs, nodes, runs.booked_mib, *span)).whole.empty:
        return None
    cluster, real = found.whole, jobs[~jobs.in_shadow]
    whole, *parts = (
        {column: core_hours(frame, column) for column in ("busy", "stranded", "idle", "extra")}
        for frame in (cluster, *found.by_partition.values())
    )
    lost = float(real.core_hours_paused.sum() + real.core_hours[real.rerun | real.failed_twice].sum())
    gained, price = None if whole["extra"] is None else whole["extra"] - lost, settings.core_hour_price
    in_gaps = runs[_started_in_gaps(runs, found.rows_by_node)]
    backfilled = float((in_gaps.end_time - in_gaps.start_time) @ in_gaps.cpus) / HOUR
    return WorkDone(
        whole=whole,
        by_partition=dict(zip(found.by_partition, parts, strict=True)),
        lost=lost,
        gained=gained,
        backfilled=backfilled,
        money=None if price is None or gained is None else price * gained,
        backfilled_money=None if price is None else price * backfilled,
        currency=settings.currency,
        nodes_guessed=sum(node.guessed for node in found.nodes.values()),
        share_placed=found.share_placed,
        busy_cpus=_for_plot(cluster),
        trial=trial and trial_result(trial, cluster, jobs),
    )


def _for_plot(cluster: pd.DataFrame) -> BusyCpus:
    start, end = float(cluster.index[0]), float(cluster.index[0] + cluster.seconds.sum())
    days, known = round((end - start) / DAY), cluster.fillna(0)
    edges = np.linspace(start, end, 1 + (days if days >= PLOT_DAYS else PLOT_STEPS))
    cpus, busy, extra = (means_between(known, column, edges[:-1], edges[1:]) for column in ("cpus", "busy", "extra"))
    with_slurmfit, without = ((each / cpus.clip(1)).round(3).tolist() for each in (busy, busy - extra))
    return BusyCpus(start=start, end=end, with_slurmfit=with_slurmfit, without=without)


def _started_in_gaps(runs: pd.DataFrame, by_node: Mapping[str, Rows]) -> NDArray[np.bool_]:
    """Marks the runs that backfill started on a lowered time, if their own limit would have delayed an older job.

    That is one that waited throughout, and then got one of the run's nodes before that limit would have ended.
    """
    submit, start, end, limit_s = runs[["submit_time", "start_time", "end_time", "time_limit_s"]].to_numpy(float).T
    candidate, found = runs.backfilled_on_plan.to_numpy(), np.zeros(len(runs), bool)
    for rows in by_node.values():
        own = rows[candidate[rows]]
        first, after = np.searchsorted(start[rows], [end[own], start[own] + limit_s[own]])
        # The earliest submission among each `width` runs that started in a row. Two such windows cover any range.
        earliest, width = submit[rows], 1
        while (after - first >= width).any():
            at = (after - first) // width == 1
            found[own[at]] |= np.minimum(earliest[first[at]], earliest[after[at] - width]) < submit[own[at]]
            earliest, width = np.minimum(earliest[:-width], earliest[width:]), 2 * width
    return found
