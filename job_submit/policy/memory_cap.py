"""Chooses a hard memory cap by its price, and bounds it by the evidence for it."""

from math import ceil, floor

from feature_store.features.windows import WINDOW_RUNS
from feature_store.request import Request
from feature_store.resource import MEMORY, TIME
from feature_store.slurm.limits import Allowance
from job_submit.policy import pricing
from job_submit.policy.brief_runs import MARGIN
from job_submit.policy.budget import Terms
from job_submit.policy.choice import ROUNDING, Choice, Policy
from job_submit.policy.reasons import Reason
from trainer.features.job import UNLIMITED_S
from trainer.model.curve import Curve
from trainer.model.forecast import Forecast

# A steady family may have this many times its largest run at any price, with this share of its usual stake.
STEADY_MARGIN, STEADY_STAKE = 2, 0.25
# Unless the model sees a real chance that even this kills the job.
STEADY_CHANCE = 0.2
# A job's core-hours at stake are those of a run as long as this quantile, and may take this share of their budget.
LONG_RUN, SHARE_AT_STAKE = 0.95, 0.5


def memory_cap(request: Request, asked: float, forecast: Forecast, policy: Policy, allowance: Allowance) -> Choice:
    settings, terms, time = policy.settings, policy.terms, forecast.curves[TIME]
    node_mib = asked * request.units_per_node
    least_mib = max(
        settings.memory.floor,
        allowance.min_mib_per_job / request.nodes,
        node_mib * (1 - settings.memory.max_cut),
        MARGIN * policy.too_low_mib,
    )
    if policy.brief_runs:
        options = _brief_options(node_mib, least_mib, policy)
    else:
        options = _forecast_options(node_mib, least_mib, kill_cost(request, node_mib, time, terms), forecast)

    reason = Reason.OVER_BUDGET if terms.overspent else Reason.FITS
    for mib, fitted_runs, stake in options:
        rounded_mib = next((size for size in policy.size_classes_mib if size >= mib), mib)
        # Slurm reads a limit of 0 as "the whole node", so never round down to it.
        cap = max(1, ceil(rounded_mib / request.least_units_per_node))
        if mib > pricing.LARGEST_CAP * node_mib or cap >= asked:
            continue
        proven = fitted_runs >= max(1, settings.min_history)
        # A family's jobs share one mistake, so its caps in flight grow only with the runs that would have fitted.
        room = terms.jobs_at_stake * stake * fitted_runs / WINDOW_RUNS - policy.caps_in_flight[MEMORY]
        if not proven:
            room = min(room, terms.jobs_at_stake - policy.unproven_in_flight)
        covers_every_run = proven and mib >= forecast.past[MEMORY].family_max * node_mib / ROUNDING**2
        if not (covers_every_run or policy.brief_runs or _can_afford_loss(request, time, terms)):
            reason = Reason.TOO_MUCH_AT_STAKE
        elif tasks := _tasks_allowed(request, settings.burst + room, policy.caps_in_flight[MEMORY]):
            return Choice(Reason.CAPPED, cap, proven, tasks)
        else:
            reason = Reason.BURST
    return Choice(reason)


def kill_cost(request: Request, node_mib: float, time: Curve | None, terms: Terms) -> float:
    """In multiples of the job's own request: the run that is lost, and the two prices."""
    run_s = (request.time_limit_s or UNLIMITED_S) * (pricing.expected_share(time) if time else 1)
    return 1 + ((terms.kill or 0) / run_s + terms.core_second * request.cpus) / (node_mib * request.nodes)


def _can_afford_loss(request: Request, time: Curve | None, terms: Terms) -> bool:
    run_s = (request.time_limit_s or UNLIMITED_S) * (pricing.share_covering(time, LONG_RUN) if time else 1)
    return request.cpus * run_s <= SHARE_AT_STAKE * terms.core_seconds_at_stake


def _tasks_allowed(request: Request, room: float, in_flight: int) -> int:
    """A submission is capped whole or not at all. Waiting tasks are capped as far as there is room."""
    if not (waiting := request.waiting):
        return request.tasks if request.at_once <= room else 0
    # If all that run at once fit within the bound, those that start next only take their places.
    replacing = waiting.starting if waiting.running <= room + in_flight else 0
    return max(0, min(request.tasks, max(replacing, floor(room))))


# MiB per node, how many of the family's runs would have fitted it, and its share of the usual stake. The best first.
_Options = list[tuple[float, float, float]]


def _forecast_options(node_mib: float, least_mib: float, cost: float, forecast: Forecast) -> _Options:
    curve, past, lowest = forecast.curves[MEMORY], forecast.past[MEMORY], least_mib / node_mib
    assert curve
    share = pricing.best_memory_cap(curve, lowest, cost)
    options = [(share, past.family_runs if share >= past.family_max else 0, 1.0)]
    # Prices pass over a short job, however safe its cap, and over every job after an overspend.
    steady = max(STEADY_MARGIN * past.steady_max, lowest)
    if steady < options[0][0] and curve.chance_above(steady) <= STEADY_CHANCE:
        options.insert(0, (steady, past.family_runs, STEADY_STAKE))
    return [(max(least_mib, share * node_mib / ROUNDING), runs, stake) for share, runs, stake in options]


def _brief_options(node_mib: float, least_mib: float, policy: Policy) -> _Options:
    runs = policy.brief_runs
    limits = runs and runs.limits(max(1, policy.settings.min_history))
    if not (runs and limits):
        return []
    proven, next_step = (ceil(max(least_mib, limit)) for limit in limits)
    return [(mib, runs.runs_within(mib), 1) for mib in ([proven] if policy.terms.overspent else [next_step, proven])]
