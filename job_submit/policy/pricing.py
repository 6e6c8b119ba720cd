"""Picks a limit from a forecast, given the prices of risk. Works on one job or on arrays of jobs.

Limits are multiples of the request. Arguments other than outlooks are scalars, or columns with a row a job.
"""

from typing import Any

import numpy as np
from msgspec import Struct

from trainer.dataset import ROUNDING
from trainer.forecast import Outlook, distribution
from trainer.inputs import Floats

# However cheap a kill may look, a cap that would fail this often is not offered.
MAX_KILL_CHANCE = 0.1
# Saving a job from dying is worth this many times its request.
RESCUE_WORTH = 6.0
# Smaller cuts are not worth a changed job.
LARGEST_CAP = 0.95
_ONE = np.float32(1)


class Prices(Struct, frozen=True):
    """None means that no price keeps caps within the budget."""

    # In MiB-seconds of memory saved: for each job killed, and for each core-second that it loses.
    kill: float | None = None
    core_second: float = 0
    # In accuracy, which is min(run, limit) / max(run, limit).
    extension: float | None = None
    size_classes_mib: tuple[int, ...] = ()
    # What remains of the budget.
    kills_left: int = 0
    core_seconds_left: float = 0


def expected_share(time: Outlook) -> Any:
    """The expected run time as a share of the time limit."""
    sizes, chances = distribution(time)
    return np.vecdot(sizes, chances)


def memory_options(memory: Outlook, lowest: Any) -> tuple[Floats, Floats]:
    """The limits that a job could get and the chance that each kills it. The request itself has no risk."""
    limits = np.maximum(memory.ladder, lowest)
    is_cap = (limits <= LARGEST_CAP) & (memory.chances <= MAX_KILL_CHANCE)
    return np.where(is_cap, limits, _ONE), memory.chances * is_cap


def kill_cost(prices: Prices, total_mib: Any, cpus: Any, run_s: Any) -> Any:
    """What a kill costs, in multiples of the job's own request: the run itself, plus the two prices."""
    return 1 + ((prices.kill or 0) / run_s + prices.core_second * cpus) / total_mib


def best_memory_option(limits: Floats, chances: Floats, cost: Any) -> Any:
    return (limits + chances * cost).argmin(-1)


def best_raise(memory: Outlook, highest: float) -> float:
    """The limit at which the jobs saved are worth the most, less the memory added. 1 if there is none."""
    at_request = int(memory.ladder.searchsorted(_ONE / ROUNDING))
    limits, chances = memory.ladder[at_request:], memory.chances[at_request:]
    costs = np.where(limits <= highest * ROUNDING, limits + RESCUE_WORTH * chances, np.inf)
    return limits.item(costs.argmin())


def time_options(time: Outlook, lowest: Any) -> tuple[Floats, Floats, Floats]:
    """The limits that a job could get, the chance that each needs extending, and its expected accuracy."""
    limits = np.maximum(time.ladder, lowest)
    is_cap = limits <= LARGEST_CAP
    limits = np.where(is_cap, limits, _ONE)
    sizes, chances = distribution(time)
    ratios = limits[..., None] / sizes[..., None, :]
    return limits, time.chances * is_cap, np.vecdot(np.minimum(ratios, _ONE / ratios), chances[..., None, :])


def best_time_option(chances: Floats, accuracy: Floats, price: float) -> Any:
    return (accuracy - price * chances).argmax(-1)
