"""Merges the reports of a run's nodes into one timeline, whose size does not depend on how many nodes it had."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import ceil, isnan

import numpy as np
import sqlalchemy as sa
from msgspec import Struct
from numpy.typing import NDArray

from feature_store.agent_figures import LAUNCH_S, LEAST_SHARE_SEEN
from feature_store.db.schema import node_reports
from feature_store.node_report import NodeReport, Series, unpack_report
from feature_store.records import Run

POINTS = 120
Values = NDArray[np.float64]


class Curve(Struct, frozen=True, kw_only=True):
    """One series, per node. Point i is a node's highest sample from i * step_s until the next. None is unknown."""

    # Over the nodes. The last two are empty if only one node has the series.
    highest: list[float | None]
    average: list[float | None]
    lowest: list[float | None]
    mean: float
    peak: float
    # Of the run's time on all of its nodes.
    share_known: float


class NodeUse(Struct, frozen=True, kw_only=True):
    node: str
    watched_s: float
    peak_memory_mib: float | None
    # By Series, for those that are known for nearly all of the run.
    means: dict[str, float]


class RunTimeline(Struct, frozen=True, kw_only=True):
    step_s: float
    nodes_reported: int
    # Whether the agents watched every node throughout.
    whole: bool
    series: dict[str, Curve]


class _Merged:
    """One series, to which nodes are added one by one."""

    def __init__(self, points: int) -> None:
        self._highest, self._lowest = np.full(points, np.nan), np.full(points, np.nan)
        self._sums, self._counts = np.zeros(points), np.zeros(points)
        self._nodes, self._total, self._known_s = 0, 0.0, 0.0

    def add(self, values: Values, mean: float, known_s: float) -> None:
        known = ~np.isnan(values)
        self._highest, self._lowest = np.fmax(self._highest, values), np.fmin(self._lowest, values)
        self._sums[known] += values[known]
        self._counts += known
        self._nodes += 1
        self._total += mean * known_s
        self._known_s += known_s

    def curve(self, node_seconds: float) -> Curve:
        several = self._nodes > 1
        return Curve(
            highest=_listed(self._highest),
            average=_listed(self._sums / np.where(self._counts, self._counts, np.nan)) if several else [],
            lowest=_listed(self._lowest) if several else [],
            mean=self._total / self._known_s,
            peak=float(np.nanmax(self._highest)),
            share_known=min(1, self._known_s / node_seconds),
        )


def _listed(values: Values) -> list[float | None]:
    return [None if isnan(value) else float(f"{value:.4g}") for value in values.tolist()]


def _regridded(report: NodeReport, highs: Sequence[float | None], run: Run, step_s: float, points: int) -> Values:
    """Keeps the peaks of a finer track, and repeats the points of a coarser one."""
    values, gridded = np.array(highs, float), np.full(points, np.nan)
    begin_s, end_s = report.start_time - run.start_time, report.end_time - run.start_time
    starts_s = begin_s + np.arange(len(values)) * report.step_s
    # Accounting's times are whole seconds on another host's clock. Points further out are of another run.
    ours = (starts_s > -LAUNCH_S) & (starts_s < points * step_s + LAUNCH_S)
    np.fmax.at(gridded, (starts_s[ours] // step_s).astype(int).clip(0, points - 1), values[ours])
    middles_s = (np.arange(points) + 0.5) * step_s
    covering = ((middles_s - begin_s) // report.step_s).astype(int)
    covered = (covering >= 0) & (covering < len(values)) & (middles_s <= end_s)
    gridded[covered] = np.fmax(gridded[covered], values[covering[covered]])
    return gridded


def timeline_of(run: Run, reports: Iterable[NodeReport]) -> tuple[RunTimeline | None, list[NodeUse]]:
    """`reports` are in the order of their nodes."""
    span_s = max(1, run.end_time - run.start_time, run.elapsed_s)
    step_s = ceil(span_s / POINTS)
    points, run_s = ceil(span_s / step_s), max(1, run.elapsed_s)
    merged: defaultdict[str, _Merged] = defaultdict(lambda: _Merged(points))
    nodes, whole = [], True
    # On a node with GPUs, the agent sends their series for every job.
    wanted = [each for each in Series if run.gpus or each not in (Series.GPUS, Series.GPU_MEMORY)]
    for node, grouped in groupby(reports, lambda report: report.node):
        own, means = list(grouped), {}
        for series in wanted:
            tracks = [(each, track) for each in own if (track := each.tracks.get(series)) and track.known_s]
            values = np.full(points, np.nan)
            for report, track in tracks:
                values = np.fmax(values, _regridded(report, track.highs, run, step_s, points))
            if np.isnan(values).all():
                continue
            known_s = sum(track.known_s for _, track in tracks)
            mean = sum(track.mean * track.known_s for _, track in tracks) / known_s
            merged[series.value].add(values, mean, known_s)
            if known_s >= LEAST_SHARE_SEEN * run_s:
                means[series.value] = mean
        watched_s = sum(each.end_time - each.start_time for each in own)
        whole &= all(each.whole for each in own) and watched_s >= LEAST_SHARE_SEEN * run_s - LAUNCH_S
        peak_mib = max(each.peak_memory_mib or 0 for each in own) or None
        nodes.append(NodeUse(node=node, watched_s=watched_s, peak_memory_mib=peak_mib, means=means))
    if not merged:
        return None, nodes
    curves = {name: each.curve(run_s * max(run.nodes, len(nodes))) for name, each in merged.items()}
    whole &= len(nodes) >= run.nodes
    return RunTimeline(step_s=step_s, nodes_reported=len(nodes), whole=whole, series=curves), nodes


def streamed_reports(connection: sa.Connection, run: Run) -> Iterator[NodeReport]:
    """One at a time, because a report is many times larger once it is unpacked."""
    keys = {key: getattr(run, key) for key in ("cluster", "job_id", "submit_time")}
    packed = connection.scalars(sa.select(node_reports.c.report).filter_by(**keys).order_by(node_reports.c.node))
    return map(unpack_report, packed.all())
