"""Chooses a planned time, or a hard time cap."""

from math import ceil, inf

from feature_store.request import Request
from feature_store.resource import TIME
from feature_store.units import MINUTE
from job_submit.policy import pricing
from job_submit.policy.budget import EXTENSION_PRICE, Terms
from job_submit.policy.cap_conditions import RESERVATION_MARGIN_S
from job_submit.policy.choice import Case, Choice, Policy, rounded_up
from job_submit.policy.reasons import Reason
from trainer.model.curve import Curve

# Outrunning a plan upsets backfill as an extension does, but it needs no guardian and no call to Slurm.
PLAN_DISCOUNT = EXTENSION_PRICE / 2


def plan(case: Case) -> Choice | None:
    if not (case.is_soft and case.curve):
        return None
    if barred := _plan_barred(case.request, case.asked, case.policy):
        return Choice(barred)
    return _lower_time(case)


def cap_time(case: Case) -> Choice:
    request, policy, settings = case.request, case.policy, case.policy.settings
    choice = _lower_time(case)
    unproven = case.forecast.past[TIME].family_runs < max(1, settings.min_history)
    if choice.limit and unproven and policy.caps_in_flight[TIME] + request.at_once > settings.burst:
        return Choice(Reason.BURST)
    return choice


def _plan_barred(request: Request, asked: float, policy: Policy) -> Reason | None:
    """A planned time cannot end a job, so it needs no rescuer and no history, and a retry may have one too."""
    site = policy.site
    if not policy.settings.time.cap:
        return Reason.SWITCHED_OFF
    if request.time_min_s:
        return Reason.OWN_TIME_MIN
    if Reason.DEADLINE in request.traits:
        return Reason.DEADLINE
    if site.ingest_stale:
        return Reason.STALE_INGEST
    # Slurm would start the job before a reservation that its real limit runs into. A guardian takes the plan back
    # in time. Without one, a job can wait until any reservation is near.
    is_watched = site.guardian_alive or policy.settings.mode == "shadow"
    if site.reservation_in_s < (asked + RESERVATION_MARGIN_S if is_watched else inf):
        return Reason.MAINTENANCE
    return Reason.OVER_BUDGET if policy.terms.extension is None else None


def _lower_time(case: Case) -> Choice:
    request, asked, terms, settings = case.request, case.asked, case.policy.terms, case.policy.settings.time
    least_s = max(settings.least_s(asked, planned=case.is_soft), request.time_min_s, case.allowance.min_time_s)
    share = time_share(case.forecast.hedged_time, asked, least_s, request.cpus, terms, planned=case.is_soft)
    limit = max(rounded_up(share * asked, MINUTE), ceil(least_s / MINUTE) * MINUTE)
    if share >= 1 or limit >= asked:
        return Choice(Reason.FITS)
    return Choice(Reason.PLANNED if case.is_soft else Reason.CAPPED, limit)


def time_share(curve: Curve, asked_s: float, least_s: float, cpus: int, terms: Terms, planned: bool) -> float:
    extension_price = (terms.extension or 0) - planned * PLAN_DISCOUNT
    return pricing.best_time_cap(curve, least_s / asked_s, asked_s, cpus, extension_price, terms.mean_run_s)
