"""Whether a job runs at the lower CPU frequency that training chose for its family. A pure function."""

from math import ceil

from feature_store.marker import LowerFrequency
from feature_store.request import Request
from feature_store.resource import TIME
from feature_store.units import MINUTE
from job_submit.config.settings import Mode
from job_submit.policy.cap_conditions import RESERVATION_MARGIN_S
from job_submit.policy.choice import FrequencyDecision, Policy
from job_submit.policy.exemptions import whole_job_reason
from job_submit.policy.reasons import Reason
from trainer.model.forecast import Forecast

# No switch under [exempt] lifts these. The frequency travels in a batch script's environment, and making up for it
# takes a time limit that is free to move.
_BARRING_TRAITS = (
    Reason.OWN_FREQUENCY,
    Reason.INTERACTIVE,
    Reason.HETEROGENEOUS,
    Reason.RECURRING,
    Reason.RESERVATION,
    Reason.SIGNAL,
    Reason.DEADLINE,
    Reason.READS_END_TIME,
)
# The most that a marker holds.
_MOST_MINUTES = 10**7 - 1


def decide_frequency(request: Request, forecast: Forecast, policy: Policy) -> FrequencyDecision:
    mode, plan = policy.settings.energy_mode, policy.frequency_plan
    if reason := whole_job_reason(request, policy) or _barred_by_request(request):
        return FrequencyDecision(mode=mode, reason=reason)
    if not plan or plan.max_slowdown > policy.settings.energy.max_slowdown:
        return FrequencyDecision(mode=mode, reason=Reason.TOP_FREQUENCY)
    minutes = (request.time_limit_s or 0) // MINUTE
    # Whatever the prediction, no run slows by more than the clock does.
    longest = ceil(minutes * plan.top_mhz / plan.frequency_mhz)
    if reason := _barred_by_time(longest, forecast, policy) or _barred_by_site(policy, mode):
        return FrequencyDecision(mode=mode, reason=reason)
    if policy.in_control_group:
        return FrequencyDecision(mode=mode, reason=Reason.CONTROL)
    lower = LowerFrequency(mhz=plan.frequency_mhz, own_minutes=minutes, longest_minutes=longest)
    return FrequencyDecision(mode=mode, reason=Reason.SAVES_ENERGY, lower=lower, plan=plan)


def _barred_by_request(request: Request) -> Reason | None:
    if Reason.EXCLUSIVE not in request.traits:
        return Reason.SHARES_NODES
    if request.time_limit_s is None:
        return Reason.NO_REQUEST
    if request.time_min_s:
        return Reason.OWN_TIME_MIN
    return next((trait for trait in _BARRING_TRAITS if trait in request.traits), None)


def _barred_by_time(longest_minutes: int, forecast: Forecast, policy: Policy) -> Reason | None:
    past, allowance = forecast.past[TIME], policy.allowance
    # Written so that a family with no recent run, whose longest is NaN, does not fit.
    fits = past.family_max * (1 + policy.settings.energy.max_slowdown) < 1
    if not fits or past.proven_short or past.retry:
        return Reason.TOO_SLOW
    if not allowance or longest_minutes > min(allowance.max_time_s / MINUTE, _MOST_MINUTES):
        return Reason.NO_ROOM_TO_EXTEND
    if allowance.has_time_quota:
        return Reason.TIME_QUOTA
    if policy.site.reservation_in_s < longest_minutes * MINUTE + RESERVATION_MARGIN_S:
        return Reason.MAINTENANCE
    return None


def _barred_by_site(policy: Policy, mode: Mode) -> Reason | None:
    site = policy.site
    if policy.backed_off:
        return Reason.BACKED_OFF
    if site.ingest_stale:
        return Reason.STALE_INGEST
    if not site.takes_frequency:
        return Reason.CANNOT_SET_FREQUENCY
    # Nothing else can take a frequency back, or keep it from the jobs that this one submits.
    if mode == "enforce" and not site.task_prolog_installed:
        return Reason.NO_TASK_PROLOG
    if mode == "enforce" and policy.settings.require_guardian and not site.guardian_alive:
        return Reason.NO_GUARDIAN
    return None
