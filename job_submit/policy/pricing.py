"""Picks a limit from a curve, given the prices of risk. Limits are multiples of the request."""

from functools import lru_cache
from itertools import pairwise
from math import e, inf, log, sqrt

from feature_store.units import MINUTE
from trainer.model.curve import ROUNDING, Curve

# Saving a job from dying is worth this many times its request.
RESCUE_WORTH = 6.0
# Smaller cuts are not worth a changed job.
LARGEST_CAP = 0.95
# The share of a node at which borrowing costs double. Jobs don't peak together, so smaller misses mostly cancel out.
PRICE_DOUBLES_AT = 0.03
# In accuracy, for running past a cap by the mean job's length. That delays the job which backfill was protecting.
OVERRUN_PRICE = 0.4
# In accuracy, for lowering by a factor e the limit of a job that ends within a minute. Its wait is most of its life.
# It is multiplied by the logarithm of the job's CPUs, since a narrow job finds room whatever its limit.
HASTE = 0.2


def _points(curve: Curve) -> list[tuple[float, float]]:
    return list(zip(curve.limits.tolist(), curve.chances.tolist(), strict=True))


def distribution(curve: Curve) -> list[tuple[float, float]]:
    """A typical use and its chance for each interval: below the first limit, between limits, and above the last."""
    points = _points(curve)
    between = [
        (sqrt(low * high), above - beyond) for (low, above), (high, beyond) in pairwise(points) if above > beyond
    ]
    return [(points[0][0] / e, 1 - points[0][1]), *between, points[-1]]


def expected_share(curve: Curve) -> float:
    return sum([use * chance for use, chance in distribution(curve)])


def share_covering(curve: Curve, runs: float) -> float:
    """The lowest limit that this share of such runs stays within, or else the request."""
    return next((limit for limit, chance in _points(curve) if chance <= 1 - runs), 1)


def best_memory_cap(memory: Curve, lowest: float, kill_cost: float) -> float:
    """The least of limit + chance x cost, all in multiples of the request. The request itself has no risk."""
    best = least_cost = 1.0
    for limit, chance in _points(memory):
        if (limit := max(limit, lowest)) > LARGEST_CAP:
            break
        if (cost := limit + chance * kill_cost) < least_cost:
            best, least_cost = limit, cost
    return best


def best_booking(memory: Curve, borrowing_price: float, node_share: float) -> float:
    """The least of booking + memory borrowed x price. The request is this share of a node.

    Memory that is booked keeps other jobs off the node's CPUs, and a pause idles them. For a small job, a price of 2
    gives the median use. The more of the node a job borrows, the likelier a pause, so the more each MiB costs.
    """
    # A use between two limits counts as the higher. Else an array of equal tasks could be booked just below its use.
    points = [(0.0, 1.0), *(point for point in _points(memory) if point[0] < 1), (1.0, 0.0)]
    uses = [(high, above - beyond) for (_, above), (high, beyond) in pairwise(points) if above > beyond]
    growth, best, least_cost = node_share / PRICE_DOUBLES_AT, 1.0, inf
    # Of the uses above the booking: their chance, and the mean and mean square of what they borrow.
    chance_above = borrowed = squares = 0.0
    # The cost has one minimum, so the search can stop where it first rises.
    for booking, chance in reversed(uses):
        step = best - booking
        borrowed, squares = borrowed + step * chance_above, squares + step * (2 * borrowed + step * chance_above)
        if (cost := booking + borrowing_price * (borrowed + growth * squares)) > least_cost:
            break
        best, least_cost, chance_above = booking, cost, chance_above + chance
    return best


# The jobs of a burst share a curve, and prices change only when a job ends.
@lru_cache(maxsize=256)
def best_time_cap(
    time: Curve, lowest: float, request_s: float, cpus: int, extension_price: float, mean_run_s: float
) -> float:
    """The limit with the best expected accuracy, less the prices. The top of the curve is the request itself."""
    above, minute, overrun_price = distribution(time)[::-1], MINUTE / request_s, OVERRUN_PRICE * request_s / mean_run_s
    # Sums, weighted by chance, over the uses below the limit and over those above it.
    use_below = use_above = inverse_above = brief = 0.0
    for use, chance in above:
        use_above, inverse_above = use_above + chance * use, inverse_above + chance / use
        brief += chance * min(1, minute / use)
    chance_above, haste, best, most_worth = 1.0, HASTE * log(cpus) * brief, 1.0, -inf
    for limit, chance_of_extension in _points(time):
        if (limit := max(limit, lowest)) > LARGEST_CAP:
            limit, chance_of_extension = 1, 0
        while above and above[-1][0] <= limit:
            use, chance = above.pop()
            use_below, use_above = use_below + chance * use, use_above - chance * use
            chance_above, inverse_above = chance_above - chance, inverse_above - chance / use
        accuracy, overrun = use_below / limit + limit * inverse_above, use_above - limit * chance_above
        worth = accuracy - haste * log(limit) - extension_price * chance_of_extension - overrun_price * overrun
        if worth > most_worth:
            best, most_worth = limit, worth
        if limit == 1:
            break
    return best


def best_raise(memory: Curve, highest: float) -> float:
    """The limit at which the jobs saved are worth the most, less the memory added. 1 if there is none."""
    costs = [
        (limit + RESCUE_WORTH * chance, limit)
        for limit, chance in _points(memory)
        if 1 / ROUNDING <= limit <= highest * ROUNDING
    ]
    return min(costs, default=(0, 1.0))[1]
