"""Chooses a planned time, or a hard time cap."""

from math import ceil, inf

from feature_store.request import Request
from feature_store.resource import TIME
from feature_store.slurm.limits import Allowance
from feature_store.units import MINUTE
from job_submit.policy import pricing
from job_submit.policy.cap_conditions import RESERVATION_MARGIN_S
from job_submit.policy.choice import Case, Choice, Policy, rounded_up
from job_submit.policy.reasons import Reason
from trainer.model.curve import Curve
from trainer.model.forecast import Forecast


def plan(case: Case) -> Choice | None:
    if not (case.is_soft and case.curve):
        return None
    if barred := _plan_barred(case.request, case.asked, case.forecast, case.policy):
        return Choice(barred)
    return _lower_time(Reason.PLANNED, case.request, case.asked, case.curve, case.policy, case.allowance)


def cap_time(case: Case) -> Choice:
    request, policy, settings = case.request, case.policy, case.policy.settings
    assert case.curve
    choice = _lower_time(Reason.CAPPED, request, case.asked, case.curve, policy, case.allowance)
    unproven = case.forecast.past[TIME].family_runs < max(1, settings.min_history)
    if choice.limit and unproven and policy.caps_in_flight[TIME] + request.at_once > settings.burst:
        return Choice(Reason.BURST)
    return choice


def _plan_barred(request: Request, asked: float, forecast: Forecast, policy: Policy) -> Reason | None:
    """A planned time cannot end a job, so it needs no rescuer."""
    site = policy.site
    if not policy.settings.time.cap:
        return Reason.SWITCHED_OFF
    if request.time_min_s:
        return Reason.OWN_TIME_MIN
    if Reason.DEADLINE in request.traits:
        return Reason.DEADLINE
    if policy.outgrown[TIME] or forecast.past[TIME].retry:
        return Reason.RETRY
    if site.ingest_stale:
        return Reason.STALE_INGEST
    # Slurm would start the job before a reservation that its real limit runs into. A guardian takes the plan back
    # in time. Without one, a job can wait until any reservation is near.
    is_watched = site.guardian_alive or policy.settings.mode == "shadow"
    if site.reservation_in_s < (asked + RESERVATION_MARGIN_S if is_watched else inf):
        return Reason.MAINTENANCE
    return Reason.OVER_BUDGET if policy.terms.extension is None else None


def _lower_time(
    reason: Reason, request: Request, asked: float, curve: Curve, policy: Policy, allowance: Allowance
) -> Choice:
    settings = policy.settings.time
    least_s = max(settings.floor, request.time_min_s, allowance.min_time_s, asked * (1 - settings.max_cut), MINUTE)
    share = pricing.best_time_cap(curve, least_s / asked, asked, policy.terms.extension or 0, policy.terms.mean_run_s)
    limit = max(rounded_up(share * asked, MINUTE), ceil(least_s / MINUTE) * MINUTE)
    return Choice(Reason.FITS) if share >= 1 or limit >= asked else Choice(reason, limit)
