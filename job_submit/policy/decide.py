"""request + forecast + policy -> decision. A pure function, shared by the server and the replay."""

from math import ceil, floor, inf

from msgspec import Struct

from feature_store.features import WINDOW_RUNS
from feature_store.limits import Allowance
from feature_store.units import HOUR, MINUTE
from job_submit.policy import pricing
from job_submit.policy.ledger import Standing
from job_submit.policy.pricing import Prices
from job_submit.policy.reasons import Reason
from job_submit.policy.request import Request
from job_submit.policy.settings import JobSettings
from trainer.forecast import Forecast, Precedent
from trainer.inputs import UNLIMITED_S
from trainer.outlook import Outlook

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


class Site(Struct, frozen=True, gc=False):
    """The state of the cluster at this moment."""

    prices: Prices
    paused: bool = False
    guardian_alive: bool = True
    epilog_installed: bool = True
    ingest_stale: bool = False
    memory_scheduled: bool = True
    memory_enforced: bool = True
    maintenance_in_s: float = inf


class Policy(Struct, frozen=True, gc=False):
    """Everything that bears on one job, apart from its request and its forecast."""

    settings: JobSettings
    site: Site
    allowance: Allowance | None
    standing: Standing = Standing()
    in_control_group: bool = False


class Verdict(Struct, frozen=True, gc=False):
    reason: Reason
    # The new limit, in MiB of the request's form or in seconds. None leaves the request as it is.
    limit: int | None = None


class Decision(Struct, frozen=True, gc=False):
    memory: Verdict
    time: Verdict

    @classmethod
    def unchanged(cls, reason: Reason) -> "Decision":
        return cls(Verdict(reason), Verdict(reason))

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
    decision = Decision(
        _memory(request, forecast, policy, policy.allowance), _time(request, forecast, policy, policy.allowance)
    )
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


def _cap_barred(forecast: Forecast, policy: Policy) -> Reason | None:
    """What stops a cap of either kind."""
    if policy.standing.outgrows_memory or forecast.memory_precedent.retry:
        return Reason.RETRY
    if policy.standing.backed_off:
        return Reason.BACKED_OFF
    if policy.site.ingest_stale:
        return Reason.STALE_INGEST
    if _needs_safety_net(policy) and not policy.site.guardian_alive:
        return Reason.NO_GUARDIAN
    if _needs_safety_net(policy) and not policy.site.epilog_installed:
        return Reason.NO_EPILOG
    return None


def _cannot_rerun(request: Request, policy: Policy) -> bool:
    """With the guardian dead a time cap kills too, and only a rerun saves the job."""
    return Reason.NO_REQUEUE in request.traits and policy.settings.exempt.no_requeue


def _needs_safety_net(policy: Policy) -> bool:
    return policy.settings.require_guardian and policy.settings.mode == "enforce"


def _memory(request: Request, forecast: Forecast, policy: Policy, allowance: Allowance) -> Verdict:
    settings, outlook, precedent = policy.settings, forecast.memory, forecast.memory_precedent
    asked = request.memory_mib
    if not policy.site.memory_scheduled:
        return Verdict(Reason.NOT_SCHEDULED)
    if asked is None:
        return Verdict(Reason.MEMORY_PER_GPU if Reason.MEMORY_PER_GPU in request.traits else Reason.NO_REQUEST)
    if outlook is None:
        return Verdict(Reason.NO_MODEL)
    if precedent.user_runs < settings.min_history:
        return Verdict(Reason.LITTLE_HISTORY)

    # Where Slurm enforces memory, a job that lived had enough, whatever its peak reads.
    wanted = _proven_need(precedent)
    if precedent.proven_short or (precedent.overused and not policy.site.memory_enforced):
        wanted = max(wanted, pricing.best_raise(outlook, settings.memory.max_raise))
    if wanted > _ROUNDING:
        if not settings.memory.raise_:
            return Verdict(Reason.SWITCHED_OFF)
        highest = min(asked * settings.memory.max_raise, allowance.max_mib(request.per_cpu))
        return _raised(asked, floor(min(ceil(asked * wanted / _ROUNDING), highest)))

    if reason := _memory_cap_barred(request, forecast, policy):
        return Verdict(reason)
    return _memory_cap(request, asked, outlook, forecast, policy, allowance)


def _memory_cap(
    request: Request, asked: float, outlook: Outlook, forecast: Forecast, policy: Policy, allowance: Allowance
) -> Verdict:
    settings, prices, precedent = policy.settings, policy.site.prices, forecast.memory_precedent
    node_mib, time_limit_s = asked * request.units_per_node, request.time_limit_s or UNLIMITED_S
    least_mib = max(settings.memory.floor, allowance.min_mib_per_job / request.nodes)
    lowest = max(least_mib / node_mib, 1 - settings.memory.max_cut)
    run_s = time_limit_s * (pricing.expected_share(forecast.time) if forecast.time else 1)
    at_once = policy.standing.memory_caps_in_flight + request.tasks
    cost = pricing.kill_cost(prices, node_mib * request.nodes, request.cpus, run_s, at_once - 1)
    share, _ = pricing.best_memory_cap(outlook, lowest, cost)
    fitted_runs = precedent.family_runs if share >= precedent.family_max else 0
    # A family's jobs share one mistake, so its caps in flight grow only with the runs that would have fitted.
    in_flight = settings.burst + prices.kills_allowed * fitted_runs / WINDOW_RUNS
    # Prices pass over a short job, however safe its cap, because it saves little. It would still start sooner.
    steady = max(STEADY_MARGIN * precedent.steady_max, lowest)
    if share >= 1 and steady < pricing.LARGEST_CAP and outlook.chance_above(steady) <= pricing.MAX_KILL_CHANCE:
        share, in_flight = steady, min(STEADY_BURSTS * settings.burst, settings.burst + prices.kills_left / 2)
    cap_mib = max(least_mib, share * node_mib / _ROUNDING)
    if prices.size_classes_mib:
        cap_mib = next((size for size in prices.size_classes_mib if size >= cap_mib), cap_mib)
    # Slurm reads a limit of 0 as "the whole node", so never round down to it.
    cap = max(1, ceil(cap_mib / request.units_per_node))
    if share >= 1 or cap >= asked:
        return Verdict(Reason.FITS)
    if fitted_runs < settings.min_history and STAKE * request.cpus * time_limit_s > prices.core_seconds_left:
        return Verdict(Reason.TOO_MUCH_AT_STAKE)
    if at_once > in_flight:
        return Verdict(Reason.BURST)
    return Verdict(Reason.CAPPED, cap)


def _memory_cap_barred(request: Request, forecast: Forecast, policy: Policy) -> Reason | None:
    if not policy.settings.memory.cap:
        return Reason.SWITCHED_OFF
    if _cannot_rerun(request, policy):
        return Reason.NO_REQUEUE
    if forecast.memory_precedent.unmeasured:
        return Reason.UNMEASURED
    if forecast.caps_failing:
        return Reason.BACKED_OFF
    if reason := _cap_barred(forecast, policy):
        return reason
    return Reason.OVER_BUDGET if policy.site.prices.kill is None else None


def _time(request: Request, forecast: Forecast, policy: Policy, allowance: Allowance) -> Verdict:
    settings, outlook, precedent = policy.settings, forecast.time, forecast.time_precedent
    asked = request.time_limit_s
    if asked is None:
        return Verdict(Reason.NO_REQUEST)
    if Reason.SIGNAL in request.traits and settings.exempt.signal:
        return Verdict(Reason.SIGNAL)
    if allowance.has_time_quota:
        return Verdict(Reason.TIME_QUOTA)
    if outlook is None:
        return Verdict(Reason.NO_MODEL)
    if precedent.user_runs < settings.min_history:
        return Verdict(Reason.LITTLE_HISTORY)

    # A family that timed out after a raise too, such as a pilot job, means to use whatever it is given.
    if (wanted := _proven_need(precedent)) > _ROUNDING and not precedent.raise_failed:
        if not settings.time.raise_:
            return Verdict(Reason.SWITCHED_OFF)
        if Reason.DEADLINE in request.traits:
            return Verdict(Reason.DEADLINE)
        highest = min(asked * settings.time.max_raise, allowance.max_time_s, max(asked, policy.site.maintenance_in_s))
        return _raised(asked, min(_whole_minutes(asked * wanted), floor(highest / MINUTE) * MINUTE))

    if not settings.time.cap:
        return Verdict(Reason.SWITCHED_OFF)
    if _cannot_rerun(request, policy):
        return Verdict(Reason.NO_REQUEUE)
    if policy.standing.outgrows_time or precedent.retry:
        return Verdict(Reason.RETRY)
    if reason := _cap_barred(forecast, policy):
        return Verdict(reason)
    if policy.site.maintenance_in_s < asked + MAINTENANCE_MARGIN_S:
        return Verdict(Reason.MAINTENANCE)
    if policy.site.prices.extension is None:
        return Verdict(Reason.OVER_BUDGET)
    least_s = max(settings.time.floor, request.time_min_s, asked * (1 - settings.time.max_cut), MINUTE)
    share, _ = pricing.best_time_cap(outlook, least_s / asked, asked, policy.site.prices)
    cap = max(_whole_minutes(share * asked), ceil(least_s / MINUTE) * MINUTE)
    if share >= 1 or cap >= asked:
        return Verdict(Reason.FITS)
    unproven = precedent.family_runs < max(1, settings.min_history)
    if unproven and policy.standing.time_caps_in_flight + request.tasks > settings.burst:
        return Verdict(Reason.BURST)
    return Verdict(Reason.CAPPED, cap)


def _proven_need(precedent: Precedent) -> float:
    """Runs that Slurm killed give only lower bounds, from which no model can tell how much more is enough."""
    return precedent.short_need if precedent.proven_short >= SHORT_RUNS_FOR_RAISE else 1


def _raised(asked: float, limit: int) -> Verdict:
    return Verdict(Reason.RAISED, limit) if limit > asked else Verdict(Reason.AT_SITE_LIMIT)


def _whole_minutes(seconds: float) -> int:
    return ceil(seconds / MINUTE / _ROUNDING) * MINUTE
