"""Gives a job more than it asks for, where its family has needed more."""

from math import floor

from feature_store.request import Request
from feature_store.resource import MEMORY, TIME, Resource
from feature_store.slurm.limits import Allowance
from feature_store.units import MINUTE
from job_submit.policy import pricing
from job_submit.policy.choice import ROUNDING, Case, Choice, Policy, rounded_up
from job_submit.policy.exemptions import EXEMPTIONS, exempt_for
from job_submit.policy.reasons import Reason
from trainer.model.curve import Curve
from trainer.model.forecast import PastRuns

# Of the latest four runs.
SHORT_RUNS_FOR_RAISE = 2
# Slurm counts whole MiB and whole minutes.
_UNITS = {MEMORY: 1, TIME: MINUTE}


def raise_limit(case: Case) -> Choice | None:
    resource, request, policy = case.resource, case.request, case.policy
    if not (case.curve and case.has_history and case.goes_by_forecast):
        return None
    share = _share_needed(resource, case.curve, case.forecast.past[resource], policy)
    if share <= ROUNDING:
        return None
    # A raise changes the real limit, so every exemption holds.
    exemption = exempt_for(EXEMPTIONS[resource], request, policy)
    return Choice(exemption) if exemption else _raise(resource, request, case.asked, share, policy, case.allowance)


def _share_needed(resource: Resource, curve: Curve, past: PastRuns, policy: Policy) -> float:
    """As a multiple of the request."""
    # A family that timed out after a raise too, such as a pilot job, means to use whatever it is given.
    if past.raise_failed:
        return 1
    # Runs that Slurm killed give only lower bounds, from which no model can tell how much more is enough.
    share = past.short_need if past.proven_short >= SHORT_RUNS_FOR_RAISE else 1
    # Where Slurm enforces memory, a job that lived had enough, whatever its peak reads.
    if resource is MEMORY and (past.proven_short or (past.overused and not policy.site.memory_enforced)):
        return max(share, pricing.best_raise(curve, policy.settings.memory.max_raise))
    return share


def _raise(
    resource: Resource, request: Request, asked: float, share: float, policy: Policy, allowance: Allowance
) -> Choice:
    settings = policy.settings.of(resource)
    if not settings.raise_:
        return Choice(Reason.SWITCHED_OFF)
    if resource is TIME and Reason.DEADLINE in request.traits:
        return Choice(Reason.DEADLINE)
    room = allowance.max_mib(request.per_cpu), min(allowance.max_time_s, policy.site.reservation_in_s)
    unit = _UNITS[resource]
    limit = min(rounded_up(asked * share, unit), floor(min(asked * settings.max_raise, room[resource]) / unit) * unit)
    return Choice(Reason.RAISED, limit) if limit > asked else Choice(Reason.AT_SITE_LIMIT)
