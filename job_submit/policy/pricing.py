"""Picks a limit from a curve, given the prices of risk.

Limits are multiples of the request. Each function takes one job, or many with their other arguments as columns.
"""

from math import e
from typing import Any

import numpy as np
from msgspec import Struct

from feature_store.units import MINUTE
from trainer.features.inputs import Floats
from trainer.model.curve import ROUNDING, Curve

# However cheap a kill may look, a cap that would fail this often is not offered.
MAX_KILL_CHANCE = 0.2
# How much the price of a kill grows when a family has as many caps in flight as the budget has kills left.
CROWDING = 2
# Saving a job from dying is worth this many times its request.
RESCUE_WORTH = 6.0
# Smaller cuts are not worth a changed job.
LARGEST_CAP = 0.95
# In accuracy, for running past a cap by the mean job's length. That delays the job which backfill was protecting.
OVERRUN_PRICE = 0.2
# In accuracy, for lowering by a factor e the limit of a job that ends within a minute. Its wait is most of its life.
HASTE = 0.2


class Prices(Struct, frozen=True, kw_only=True):
    """None means that no price keeps caps within the budget."""

    # In MiB-seconds of memory saved: for each job killed, and for each core-second that it loses.
    kill: float | None = None
    core_second: float = 0
    # In accuracy, which is min(run, limit) / max(run, limit): for each job extended, and each second past its cap.
    extension: float | None = None
    overrun_second: float = 0
    size_classes_mib: tuple[int, ...] = ()
    # The budget, and what remains of it.
    kills_allowed: int = 0
    kills_left: int = 0
    core_seconds_left: float = 0


def _distribution(curve: Curve) -> tuple[Floats, Floats]:
    """A typical use and its chance for each interval: below the first limit, between limits, and above the last."""
    limits, chances = curve.limits, curve.chances
    uses = np.concatenate([limits[..., :1] / e, np.sqrt(limits[..., :-1] * limits[..., 1:]), limits[..., -1:]], -1)
    return uses, np.concatenate([1 - chances[..., :1], chances[..., :-1] - chances[..., 1:], chances[..., -1:]], -1)


def expected_share(time: Curve) -> Any:
    """The expected run time as a share of the time limit."""
    return np.vecdot(*_distribution(time))


def kill_cost(prices: Prices, total_mib: Any, cpus: Any, run_s: Any, siblings: int = 0) -> Any:
    """What a kill costs, in multiples of the job's own request: the run itself, plus the two prices.

    `siblings` are the family's other capped jobs in the queue, which the same mistake would kill too.
    """
    crowding = 1 + CROWDING * siblings / max(1, prices.kills_left)
    return 1 + (crowding * (prices.kill or 0) / run_s + prices.core_second * cpus) / total_mib


def _cheapest(costs: Floats, *options: Floats) -> list[Any]:
    """For each job, its value in each of the options at the place of its least cost."""
    places = (*np.indices(costs.shape[:-1]), costs.argmin(-1))
    return [values[places] for values in options]


def best_memory_cap(memory: Curve, lowest: Any, cost: Any) -> list[Any]:
    """The limit with the best expected saving, and the chance that it kills the job. 1 and 0 if there is none."""
    limits, chances = np.maximum(memory.limits, lowest), memory.chances
    costs = limits + chances * cost
    is_option = (limits <= LARGEST_CAP) & (chances <= MAX_KILL_CHANCE) & (costs < 1)
    return _cheapest(np.where(is_option, costs, 1), np.where(is_option, limits, 1), chances * is_option)


def best_time_cap(time: Curve, lowest: Any, request_s: Any, prices: Prices) -> Any:
    """The limit with the best expected accuracy after the prices. The top of the curve is the request itself."""
    uses, chances = _distribution(time)
    limits = np.maximum(time.limits, lowest)
    limits[limits > LARGEST_CAP] = 1
    # For each limit and each use.
    shares = uses[..., None, :] / limits[..., None]
    accuracy = np.vecdot(np.minimum(shares, 1 / shares), chances[..., None, :])
    overrun = np.vecdot(np.maximum(shares - 1, 0), chances[..., None, :]) * limits
    brevity = np.vecdot(np.minimum(1, MINUTE / request_s / uses), chances)[..., None]
    costs = (
        (prices.extension or 0) * time.chances * (limits < 1)
        + prices.overrun_second * request_s * overrun
        + HASTE * brevity * np.log(limits)
    )
    return _cheapest(costs - accuracy, limits)[0]


def best_raise(memory: Curve, highest: float) -> float:
    """The limit at which the jobs saved are worth the most, less the memory added. 1 if there is none."""
    is_option = (memory.limits >= 1 / ROUNDING) & (memory.limits <= highest * ROUNDING)
    return float(memory.limits[np.where(is_option, memory.limits + RESCUE_WORTH * memory.chances, np.inf).argmin()])
