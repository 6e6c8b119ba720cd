"""request + forecast + policy -> decision. A pure function."""

from collections.abc import Sequence
from math import ceil, floor, inf

from msgspec.structs import replace

from feature_store.features.windows import WINDOW_RUNS
from feature_store.resource import MEMORY, RESOURCES, TIME, Resource
from feature_store.slurm.limits import Allowance
from feature_store.units import HOUR, MINUTE
from job_submit.policy import pricing
from job_submit.policy.choice import ROUNDING, Choice, Decision, Policy
from job_submit.policy.loan import loan, loan_barred
from job_submit.policy.memory_cap import memory_cap
from job_submit.policy.reasons import Reason
from job_submit.policy.request import ASKS_REQUEUE, AWAITS_LOAN, Request
from trainer.model.curve import Curve
from trainer.model.forecast import Forecast, PastRuns

# Each is also the name of a trait and of its switch under [exempt].
WHOLE_JOB_EXEMPTIONS = (
    Reason.OPT_OUT,
    Reason.HETEROGENEOUS,
    Reason.INTERACTIVE,
    Reason.ONDEMAND,
    Reason.RECURRING,
    Reason.RESERVATION,
)
# What holds even where the job keeps its own limit, and only the scheduler is told of a lower one.
SOFT_EXEMPTIONS = {
    MEMORY: (Reason.WHOLE_NODE_MEMORY, Reason.EXCLUSIVE, Reason.MEMORY_PER_GPU, Reason.SITE_MEMORY),
    TIME: (Reason.READS_END_TIME,),
}
EXEMPTIONS = {
    MEMORY: (*SOFT_EXEMPTIONS[MEMORY], Reason.SCRIPT_MEMORY),
    TIME: (Reason.SIGNAL, Reason.READS_END_TIME, Reason.SITE_TIME),
}
# Waiting can change these.
PASSING_REASONS = (Reason.BURST, Reason.LITTLE_HISTORY, Reason.BACKED_OFF, Reason.WAVE_OF_KILLS)
# These too, for an array, or where the family has yet to show what it uses.
PRICED_REASONS = (Reason.CAPPED, Reason.FITS, Reason.OVER_BUDGET, Reason.TOO_MUCH_AT_STAKE)
# A loan waits only for a forecast that shows room for one.
LOAN_REASONS = (Reason.NO_MODEL, Reason.STALE_INGEST, Reason.FITS)
# One draw decides for a whole array, so a larger one would give up many jobs for a single sample.
MOST_CONTROL_TASKS = 20
# Of the latest four runs.
SHORT_RUNS_FOR_RAISE = 2
# The guardian needs time to see a job before it can restore it.
RESERVATION_MARGIN_S = HOUR
# Slurm counts whole MiB and whole minutes.
_UNITS = {MEMORY: 1, TIME: MINUTE}


def decide(request: Request, forecast: Forecast, policy: Policy) -> Decision:
    if reason := whole_job_reason(request, policy):
        return Decision.unchanged(reason)
    assert policy.allowance
    if request.waiting:
        return Decision(_late_choice(request, forecast, policy, policy.allowance), Choice(Reason.FITS))
    decision = Decision(*[_choose(resource, request, forecast, policy, policy.allowance) for resource in RESOURCES])
    if policy.in_control_group and request.tasks <= MOST_CONTROL_TASKS:
        # Only jobs that would have changed join the control group, so that it compares with those that did.
        return Decision.unchanged(Reason.CONTROL) if decision.changes_job else decision
    if _may_size_late(decision.memory.reason, request, forecast, policy, policy.allowance):
        awaits_loan = _nodes_lend(policy, policy.allowance)
        return Decision(replace(decision.memory, may_size_late=True, awaits_loan=awaits_loan), decision.time)
    return decision


def _may_size_late(reason: Reason, request: Request, forecast: Forecast, policy: Policy, allowance: Allowance) -> bool:
    is_unsettled = request.tasks > 1 or forecast.past[MEMORY].family_runs < WINDOW_RUNS
    if allowance.has_memory_quota:
        return False
    # The queue will not show a job's traits again, so those that bar a size are checked now.
    if _nodes_lend(policy, allowance):
        return reason in LOAN_REASONS and is_unsettled and not loan_barred(request, policy)
    if not (reason in PASSING_REASONS or (reason in PRICED_REASONS and is_unsettled)):
        return False
    if any(policy.outgrown) or _exempt_for(EXEMPTIONS[MEMORY], request, policy):
        return False
    return policy.settings.memory.cap and not _rerun_barred(request, policy)


def _late_choice(request: Request, forecast: Forecast, policy: Policy, allowance: Allowance) -> Choice:
    if allowance.has_memory_quota:
        return Choice(Reason.MEMORY_QUOTA)
    # The job was found fit for either a loan or a hard cap, and lending may have started or stopped since.
    if (AWAITS_LOAN in request.traits) != _nodes_lend(policy, allowance):
        return Choice(Reason.NOT_RERUNNABLE)
    choice = _choose(MEMORY, request, forecast, policy, allowance)
    return Choice(Reason.FITS) if choice.reason is Reason.RAISED else choice


def whole_job_reason(request: Request, policy: Policy) -> Reason | None:
    """Why nothing about the job may be changed."""
    if policy.settings.mode == "off":
        return Reason.MODE_OFF
    if policy.site.paused:
        return Reason.PAUSED
    if policy.site.federated:
        return Reason.FEDERATED
    if reason := _exempt_for(WHOLE_JOB_EXEMPTIONS, request, policy):
        return reason
    if policy.site.in_control_period and policy.settings.mode == "enforce":
        return Reason.CONTROL_PERIOD
    if policy.allowance is None:
        return Reason.LIMITS_UNKNOWN
    asked = (request.time_limit_s, request.memory_mib, request.per_cpu, request.nodes, request.cpus)
    return None if policy.allowance.admits(*asked) else Reason.OVER_SITE_LIMIT


def _exempt_for(reasons: Sequence[Reason], request: Request, policy: Policy) -> Reason | None:
    for reason in reasons if request.traits else ():
        if reason in request.traits and getattr(policy.settings.exempt, reason):
            return reason
    return None


def _choose(resource: Resource, request: Request, forecast: Forecast, policy: Policy, allowance: Allowance) -> Choice:
    asked, curve = (request.memory_mib, request.time_limit_s)[resource], forecast.curves[resource]
    if resource is MEMORY and not policy.site.memory_scheduled:
        return Choice(Reason.NOT_SCHEDULED)
    soft = _nodes_lend(policy, allowance) if resource is MEMORY else _time_is_soft(policy)
    exemption = _exempt_for(EXEMPTIONS[resource], request, policy)
    if exemption and (reason := _exempt_for(SOFT_EXEMPTIONS[resource], request, policy) if soft else exemption):
        return Choice(reason)
    if asked is None:
        per_gpu = resource is MEMORY and Reason.MEMORY_PER_GPU in request.traits
        return Choice(Reason.MEMORY_PER_GPU if per_gpu else Reason.NO_REQUEST)
    if resource is TIME and allowance.has_time_quota:
        return Choice(Reason.TIME_QUOTA)
    has_history = forecast.past[resource].user_runs >= policy.settings.min_history
    by_forecast = resource is TIME or not policy.brief_runs
    share = _share_needed(resource, curve, forecast.past[resource], policy) if curve and has_history else 1
    if by_forecast and share > ROUNDING:
        # A raise changes the real limit, so every exemption holds.
        return Choice(exemption) if exemption else _raise(resource, request, asked, share, policy, allowance)
    if resource is MEMORY and soft:
        return loan(request, asked, forecast, policy, allowance)
    if by_forecast and not (curve and has_history):
        return Choice(Reason.LITTLE_HISTORY if curve else Reason.NO_MODEL)
    if resource is TIME and allowance.limits_running_minutes:
        return Choice(Reason.TIME_QUOTA)
    if resource is TIME and soft and curve:
        barred = _plan_barred(request, asked, forecast, policy)
        return Choice(barred) if barred else _lower_time(Reason.PLANNED, request, asked, curve, policy, allowance)
    if reason := _cap_barred(resource, request, asked, forecast, policy):
        return Choice(reason)
    if resource is TIME and curve:
        return _time_cap(request, asked, curve, forecast.past[TIME], policy, allowance)
    return memory_cap(request, asked, forecast, policy, allowance)


def _nodes_lend(policy: Policy, allowance: Allowance) -> bool:
    return policy.settings.memory.lend and allowance.nodes_lend


def _time_is_soft(policy: Policy) -> bool:
    return policy.settings.time.soft and policy.site.time_min_is_soft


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
    limit = min(_rounded_up(asked * share, unit), floor(min(asked * settings.max_raise, room[resource]) / unit) * unit)
    return Choice(Reason.RAISED, limit) if limit > asked else Choice(Reason.AT_SITE_LIMIT)


def _cap_barred(
    resource: Resource, request: Request, asked: float, forecast: Forecast, policy: Policy
) -> Reason | None:
    settings, site = policy.settings, policy.site
    needs_rescuers = settings.require_guardian and settings.mode == "enforce"
    if not settings.of(resource).cap:
        return Reason.SWITCHED_OFF
    if resource is MEMORY and (reason := _rerun_barred(request, policy)):
        return reason
    # With the guardian dead a time cap kills too, and only a rerun saves the job.
    if Reason.NO_REQUEUE in request.traits and settings.exempt.no_requeue:
        return Reason.NO_REQUEUE
    if forecast.past[resource].unmeasured and not policy.brief_runs:
        return Reason.UNMEASURED
    # A retry with more memory keeps its time as well.
    if any(policy.outgrown[each] or forecast.past[each].retry for each in {MEMORY, resource}):
        return Reason.RETRY
    if policy.backed_off:
        return Reason.BACKED_OFF
    if resource is MEMORY and forecast.past[MEMORY].last_end < policy.wave_at:
        return Reason.WAVE_OF_KILLS
    if site.ingest_stale:
        return Reason.STALE_INGEST
    if needs_rescuers and not site.guardian_alive:
        return Reason.NO_GUARDIAN
    if needs_rescuers and not site.epilog_installed:
        return Reason.NO_EPILOG
    if site.updates_refused:
        return Reason.UPDATES_REFUSED
    if resource is TIME and (reason := _extension_barred(request, asked, policy)):
        return reason
    return Reason.OVER_BUDGET if (policy.terms.kill, policy.terms.extension)[resource] is None else None


def _rerun_barred(request: Request, policy: Policy) -> Reason | None:
    """A hard memory cap stands on a rerun, which cannot be made safe from outside the job."""
    if Reason.NO_REQUEUE in request.traits:
        return Reason.NO_REQUEUE
    if not (ASKS_REQUEUE in request.traits or policy.settings.assume_rerunnable):
        return Reason.NOT_RERUNNABLE
    if not policy.site.caps_kill:
        return Reason.SLURM_SETTINGS
    return next((trait for trait in (Reason.DEADLINE, Reason.UNCLEAR_ENDING) if trait in request.traits), None)


def _extension_barred(request: Request, asked: float, policy: Policy) -> Reason | None:
    site = policy.site
    if trait := next((trait for trait in (Reason.DEADLINE, Reason.LIMIT_MAIL) if trait in request.traits), None):
        return trait
    if site.reservation_in_s < asked + RESERVATION_MARGIN_S:
        return Reason.MAINTENANCE
    if site.extendable is not None and policy.time_caps_in_flight + request.at_once > site.extendable:
        return Reason.RATE_LIMIT
    return None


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


def _time_cap(
    request: Request, asked: float, curve: Curve, past: PastRuns, policy: Policy, allowance: Allowance
) -> Choice:
    choice, settings = _lower_time(Reason.CAPPED, request, asked, curve, policy, allowance), policy.settings
    unproven = past.family_runs < max(1, settings.min_history)
    if choice.limit and unproven and policy.caps_in_flight[TIME] + request.at_once > settings.burst:
        return Choice(Reason.BURST)
    return choice


def _lower_time(
    reason: Reason, request: Request, asked: float, curve: Curve, policy: Policy, allowance: Allowance
) -> Choice:
    settings = policy.settings.time
    least_s = max(settings.floor, request.time_min_s, allowance.min_time_s, asked * (1 - settings.max_cut), MINUTE)
    share = pricing.best_time_cap(curve, least_s / asked, asked, policy.terms.extension or 0, policy.terms.mean_run_s)
    limit = max(_rounded_up(share * asked, MINUTE), ceil(least_s / MINUTE) * MINUTE)
    return Choice(Reason.FITS) if share >= 1 or limit >= asked else Choice(reason, limit)


def _rounded_up(limit: float, unit: int) -> int:
    return ceil(limit / unit / ROUNDING) * unit
