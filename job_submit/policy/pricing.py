"""Picks a limit from a forecast, given the prices of risk. Works on one job or on arrays of jobs.

Limits are multiples of the request. Arguments other than outlooks are scalars, or arrays with a value a job.
"""

from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np
from msgspec import Struct

from feature_store.units import MINUTE
from job_submit.policy import _choice
from trainer.dataset import ROUNDING
from trainer.outlook import Outlook, Outlooks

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


class Prices(Struct, frozen=True):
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


def _choose(chooser: Callable[[Any, Any], Any], outlook: Outlook | Outlooks, terms: tuple[Any, ...]) -> Any:
    if isinstance(outlook, Outlook):
        return chooser(outlook.packed, terms)
    table = np.empty((len(outlook), len(terms)), np.float32)
    for column, term in enumerate(terms):
        table[:, column] = term
    return np.frombuffer(chooser(outlook, table), np.float32).reshape(-1, 2).T


def expected_share(time: Outlook | Outlooks) -> Any:
    """The expected run time as a share of the time limit."""
    return _choose(_choice.means, time, ())[0]


def kill_cost(prices: Prices, total_mib: Any, cpus: Any, run_s: Any, siblings: int = 0) -> Any:
    """What a kill costs, in multiples of the job's own request: the run itself, plus the two prices.

    `siblings` are the family's other capped jobs in the queue, which the same mistake would kill too.
    """
    crowding = 1 + CROWDING * siblings / max(1, prices.kills_left)
    return 1 + (crowding * (prices.kill or 0) / run_s + prices.core_second * cpus) / total_mib


def best_memory_cap(memory: Outlook | Outlooks, lowest: Any, cost: Any) -> Any:
    """The limit with the best expected saving, and the chance that it kills the job. 1 and 0 if there is none."""
    return _choose(_choice.memory_caps, memory, (lowest, LARGEST_CAP, MAX_KILL_CHANCE, cost))


def best_time_cap(time: Outlook | Outlooks, lowest: Any, request_s: Any, prices: Prices) -> Any:
    """The limit with the best expected accuracy after the prices, and the chance that it needs extending."""
    terms = (lowest, LARGEST_CAP, prices.extension, prices.overrun_second * request_s, HASTE, MINUTE / request_s)
    return _choose(_choice.time_caps, time, terms)


def best_raise(memory: Outlook, highest: float) -> float:
    """The limit at which the jobs saved are worth the most, less the memory added. 1 if there is none."""
    best, least_cost = 1.0, inf
    for limit, chance in zip(memory.ladder.tolist(), memory.chances.tolist(), strict=True):
        if 1 / ROUNDING <= limit <= highest * ROUNDING and (cost := limit + RESCUE_WORTH * chance) < least_cost:
            best, least_cost = limit, cost
    return best
