"""request + forecast + policy -> decision. A pure function."""

from collections.abc import Sequence
from math import ceil, floor, inf
from typing import NamedTuple

from msgspec import Struct

from feature_store.features.windows import WINDOW_RUNS
from feature_store.resource import MEMORY, RESOURCES, TIME, Resource
from feature_store.slurm.limits import Allowance
from feature_store.units import HOUR, MINUTE
from job_submit.config.settings import JobSettings
from job_submit.policy import pricing
from job_submit.policy.pricing import Prices
from job_submit.policy.reasons import Reason
from job_submit.policy.request import Request
from trainer.features.job import UNLIMITED_S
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
    Reason.WHOLE_NODE_MEMORY,
    Reason.EXCLUSIVE,
    Reason.MEMORY_PER_GPU,
    Reason.SCRIPT_MEMORY,
)
# Of the latest four runs.
SHORT_RUNS_FOR_RAISE = 2
# The guardian needs time to see a job before it can restore it.
MAINTENANCE_MARGIN_S = HOUR
# A steady family's cap is this many times its largest run, with up to this many bursts in flight.
STEADY_MARGIN, STEADY_BURSTS = 2, 4
# A job whose family has not shown that its cap will hold is taken to stake this share of its time limit.
STAKE = 0.5
_ROUNDING = 1.00001
# Slurm counts whole MiB and whole minutes.
_UNITS = {MEMORY: 1, TIME: MINUTE}


class Site(Struct, frozen=True, gc=False, kw_only=True):
    """The state of the cluster at this moment."""

    paused: bool = False
    guardian_alive: bool = True
    epilog_installed: bool = True
    ingest_stale: bool = False
    memory_scheduled: bool = True
    memory_enforced: bool = True
    maintenance_in_s: float = inf


class Policy(Struct, frozen=True, gc=False, kw_only=True):
    """Everything that bears on one job, apart from its request and its forecast."""

    settings: JobSettings
    site: Site
    allowance: Allowance | None
    prices: Prices
    # For each resource: the family's capped jobs that have not ended, and whether this job looks like a larger retry.
    caps_in_flight: Sequence[int] = (0, 0)
    outgrown: Sequence[bool] = (False, False)
    backed_off: bool = False
    in_control_group: bool = False


class Choice(Struct, frozen=True, gc=False):
    reason: Reason
    # The new limit, in MiB of the request's form or in seconds. None leaves the request as it is.
    limit: int | None = None


class Decision(NamedTuple):
    """Can be indexed by Resource."""

    memory: Choice
    time: Choice

    @classmethod
    def unchanged(cls, reason: Reason) -> "Decision":
        return cls(memory=Choice(reason), time=Choice(reason))

    @property
    def changes_job(self) -> bool:
        return bool(self.memory.limit or self.time.limit)

    @property
    def reason(self) -> str:
        if self.memory.reason is self.time.reason:
            return str(self.memory.reason)
        return "memory:" + self.memory.reason + " time:" + self.time.reason


def decide(request: Request, forecast: Forecast, policy: Policy) -> Decision:
    if reason := _exemption(request, policy):
        return Decision.unchanged(reason)
    if policy.allowance is None:
        return Decision.unchanged(Reason.LIMITS_UNKNOWN)
    if _breaks_site_limits(request, policy.allowance):
        return Decision.unchanged(Reason.OVER_SITE_LIMIT)
    decision = Decision(*[_choose(resource, request, forecast, policy, policy.allowance) for resource in RESOURCES])
    # Only jobs that would have changed join the control group, so that it compares with those that did.
    return Decision.unchanged(Reason.CONTROL) if policy.in_control_group and decision.changes_job else decision


def _exemption(request: Request, policy: Policy) -> Reason | None:
    if policy.settings.mode == "off":
        return Reason.MODE_OFF
    if policy.site.paused:
        return Reason.PAUSED
    if request.traits:
        for reason in WHOLE_JOB_EXEMPTIONS:
            if reason in request.traits and getattr(policy.settings.exempt, reason):
                return reason
    return None


def _breaks_site_limits(request: Request, allowance: Allowance) -> bool:
    if (request.time_limit_s or inf) > allowance.max_time_s:
        return True
    if request.memory_mib is None:
        return False
    total_mib = request.memory_mib * request.units_per_node * request.nodes
    return request.memory_mib > allowance.max_mib(request.per_cpu) or total_mib < allowance.min_mib_per_job


def _choose(resource: Resource, request: Request, forecast: Forecast, policy: Policy, allowance: Allowance) -> Choice:
    asked, curve = (request.memory_mib, request.time_limit_s)[resource], forecast.curves[resource]
    if resource is MEMORY and not policy.site.memory_scheduled:
        return Choice(Reason.NOT_SCHEDULED)
    if asked is None:
        per_gpu = resource is MEMORY and Reason.MEMORY_PER_GPU in request.traits
        return Choice(Reason.MEMORY_PER_GPU if per_gpu else Reason.NO_REQUEST)
    if resource is TIME and Reason.SIGNAL in request.traits and policy.settings.exempt.signal:
        return Choice(Reason.SIGNAL)
    if resource is TIME and allowance.has_time_quota:
        return Choice(Reason.TIME_QUOTA)
    if curve is None:
        return Choice(Reason.NO_MODEL)
    if forecast.past[resource].user_runs < policy.settings.min_history:
        return Choice(Reason.LITTLE_HISTORY)
    if (share := _share_needed(resource, curve, forecast.past[resource], policy)) > _ROUNDING:
        return _raise(resource, request, asked, share, policy, allowance)
    if reason := _cap_barred(resource, request, asked, forecast, policy):
        return Choice(reason)
    if resource is MEMORY:
        return _memory_cap(request, asked, curve, forecast, policy, allowance)
    return _time_cap(request, asked, curve, forecast.past[TIME], policy)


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
    room = allowance.max_mib(request.per_cpu), min(allowance.max_time_s, policy.site.maintenance_in_s)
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
    # With the guardian dead a time cap kills too, and only a rerun saves the job.
    if Reason.NO_REQUEUE in request.traits and settings.exempt.no_requeue:
        return Reason.NO_REQUEUE
    if forecast.past[resource].unmeasured:
        return Reason.UNMEASURED
    # A retry with more memory keeps its time as well.
    if any(policy.outgrown[each] or forecast.past[each].retry for each in {MEMORY, resource}):
        return Reason.RETRY
    if policy.backed_off or (resource is MEMORY and forecast.caps_failing):
        return Reason.BACKED_OFF
    if site.ingest_stale:
        return Reason.STALE_INGEST
    if needs_rescuers and not site.guardian_alive:
        return Reason.NO_GUARDIAN
    if needs_rescuers and not site.epilog_installed:
        return Reason.NO_EPILOG
    if resource is TIME and site.maintenance_in_s < asked + MAINTENANCE_MARGIN_S:
        return Reason.MAINTENANCE
    return Reason.OVER_BUDGET if (policy.prices.kill, policy.prices.extension)[resource] is None else None


def _memory_cap(
    request: Request, asked: float, curve: Curve, forecast: Forecast, policy: Policy, allowance: Allowance
) -> Choice:
    settings, prices, past, time = policy.settings, policy.prices, forecast.past[MEMORY], forecast.curves[TIME]
    node_mib, time_limit_s = asked * request.units_per_node, request.time_limit_s or UNLIMITED_S
    least_mib = max(settings.memory.floor, allowance.min_mib_per_job / request.nodes)
    lowest = max(least_mib / node_mib, 1 - settings.memory.max_cut)
    run_s = time_limit_s * (float(pricing.expected_share(time)) if time else 1)
    at_once = policy.caps_in_flight[MEMORY] + request.tasks
    cost = pricing.kill_cost(prices, node_mib * request.nodes, request.cpus, run_s, at_once - 1)
    share = float(pricing.best_memory_cap(curve, lowest, cost)[0])
    fitted_runs = past.family_runs if share >= past.family_max else 0
    # A family's jobs share one mistake, so its caps in flight grow only with the runs that would have fitted.
    in_flight = settings.burst + prices.kills_allowed * fitted_runs / WINDOW_RUNS
    # Prices pass over a short job, however safe its cap, because it saves little. It would still start sooner.
    steady = max(STEADY_MARGIN * past.steady_max, lowest)
    if share >= 1 and steady < pricing.LARGEST_CAP and curve.chance_above(steady) <= pricing.MAX_KILL_CHANCE:
        share, in_flight = steady, min(STEADY_BURSTS * settings.burst, settings.burst + prices.kills_left / 2)
    cap_mib = max(least_mib, share * node_mib / _ROUNDING)
    cap_mib = next((size for size in prices.size_classes_mib if size >= cap_mib), cap_mib)
    # Slurm reads a limit of 0 as "the whole node", so never round down to it.
    cap = max(1, ceil(cap_mib / request.units_per_node))
    if share >= 1 or cap >= asked:
        return Choice(Reason.FITS)
    if fitted_runs < settings.min_history and STAKE * request.cpus * time_limit_s > prices.core_seconds_left:
        return Choice(Reason.TOO_MUCH_AT_STAKE)
    return Choice(Reason.BURST) if at_once > in_flight else Choice(Reason.CAPPED, cap)


def _time_cap(request: Request, asked: float, curve: Curve, past: PastRuns, policy: Policy) -> Choice:
    settings = policy.settings
    least_s = max(settings.time.floor, request.time_min_s, asked * (1 - settings.time.max_cut), MINUTE)
    share = float(pricing.best_time_cap(curve, least_s / asked, asked, policy.prices))
    cap = max(_rounded_up(share * asked, MINUTE), ceil(least_s / MINUTE) * MINUTE)
    if share >= 1 or cap >= asked:
        return Choice(Reason.FITS)
    unproven = past.family_runs < max(1, settings.min_history)
    if unproven and policy.caps_in_flight[TIME] + request.tasks > settings.burst:
        return Choice(Reason.BURST)
    return Choice(Reason.CAPPED, cap)


def _rounded_up(limit: float, unit: int) -> int:
    return ceil(limit / unit / _ROUNDING) * unit
