"""Compares the periods that a trial enforced with those that it left alone."""

from math import ceil, floor, log2
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec import Struct

from feature_store.units import DAY, MINUTE
from job_submit.policy.trial import is_left_alone
from job_submit.replay.occupancy import Values, means_between

# The four intervals hold together 95% of the time, so each end of each gets an eighth of the rest.
TAIL = 0.05 / 8
FEWEST_PAIRS = ceil(-log2(TAIL))
_REDRAWS = 7999


class TrialSpan(NamedTuple):
    period_s: int
    start: float
    end: float


class Effect(Struct, frozen=True, kw_only=True):
    left_alone: float
    enforced: float
    # Of the change. None while the pairs of periods are too few.
    interval: tuple[float, float] | None

    @property
    def is_clear(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


class TrialResult(Struct, frozen=True, kw_only=True):
    period_s: int
    pairs: int
    # The start of each period is left out, since jobs of the period before still fill the cluster.
    settling_s: float
    effects: dict[str, Effect]


def trial_result(span: TrialSpan, cluster: pd.DataFrame, jobs: pd.DataFrame) -> TrialResult:
    """`cluster` is the whole of an Occupancy."""
    period_s, first, last = span.period_s, cluster.index[0], cluster.index[0] + cluster.seconds.sum()
    pairs = np.arange(ceil(max(span.start, first) / (2 * period_s)), floor(min(span.end, last) / (2 * period_s)))
    # A row for each pair: the period that was left alone, then the one that was enforced.
    order = [(0, 1) if is_left_alone(period_s, 2 * pair * period_s) else (1, 0) for pair in pairs]
    ends = (2 * pairs[:, None] + np.reshape(order, (-1, 2)) + 1) * period_s
    stays_s = jobs.end_time - jobs.submit_time
    most_work_s = np.quantile(stays_s, 0.9, weights=jobs.core_hours + 1e-9, method="inverted_cdf")
    settling_s = min(float(most_work_s), period_s / 2)
    starts = ends - period_s + settling_s

    def total(times: "pd.Series[int]", values: "pd.Series[float]") -> Values:
        by_time = values.groupby(times).sum()
        so_far = np.append(0, by_time.cumsum())[np.searchsorted(by_time.index, [starts, ends])]
        return np.asarray(so_far[1] - so_far[0])

    submitted = total(jobs.submit_time, pd.Series(1.0, jobs.index))
    waited_min = total(jobs.submit_time, (jobs.last_start_time - jobs.submit_time).clip(lower=0) / MINUTE)
    measures = {
        "busy_cpus": means_between(cluster, "busy", starts, ends),
        "stranded_cpus": means_between(cluster, "stranded", starts, ends),
        "jobs_a_day": total(jobs.last_end_time, pd.Series(DAY / (period_s - settling_s), jobs.index)),
        "wait_min": waited_min / np.where(submitted, submitted, np.nan),
    }
    known = {name: sides[~np.isnan(sides).any(axis=1)] for name, sides in measures.items()}
    effects = {name: _effect(sides) for name, sides in known.items() if len(sides)}
    return TrialResult(period_s=period_s, pairs=len(pairs), settling_s=settling_s, effects=effects)


def _effect(sides: Values) -> Effect:
    """The interval has each change that a test by drawing the periods again accepts, so it assumes nothing of the load.

    Its ends are quantiles of the mean change over random subsets of the pairs (Hartigan, 1969).
    """
    changes, interval = sides[:, 1] - sides[:, 0], None
    if len(changes) >= FEWEST_PAIRS:
        subsets = np.random.default_rng(0).integers(2, size=(_REDRAWS, len(changes)), dtype=bool)
        sizes = subsets.sum(axis=1)
        means = np.sort((subsets @ changes)[sizes > 0] / sizes[sizes > 0]).round(6)
        # An empty subset is the draw that really took place, which counts against both ends.
        rank = max(0, int(TAIL * (_REDRAWS + 1)) - 1 - int((sizes == 0).sum()))
        interval = float(means[rank]), float(means[-1 - rank])
    return Effect(left_alone=float(sides[:, 0].mean()), enforced=float(sides[:, 1].mean()), interval=interval)
