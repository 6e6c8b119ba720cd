"""request + forecast + policy -> decision. A pure function, made of the ordered steps in STEPS."""

from collections.abc import Callable

from msgspec.structs import replace

from feature_store.features.windows import WINDOW_RUNS
from feature_store.request import Request
from feature_store.resource import MEMORY, TIME, Resource
from feature_store.slurm.limits import Allowance
from job_submit.policy.cap_conditions import cap_is_unsafe, rerun_barred
from job_submit.policy.choice import Case, Choice, Decision, Policy
from job_submit.policy.exemptions import EXEMPTIONS, exempt, exempt_for, whole_job_reason
from job_submit.policy.frequency import decide_frequency
from job_submit.policy.loan import loan, loan_barred
from job_submit.policy.lower_time import cap_time, plan
from job_submit.policy.memory_cap import memory_cap
from job_submit.policy.raises import raise_limit
from job_submit.policy.reasons import Reason
from job_submit.policy.traits import AWAITS_LOAN
from trainer.model.forecast import Forecast

# Waiting can change these.
PASSING_REASONS = (Reason.BURST, Reason.LITTLE_HISTORY, Reason.BACKED_OFF, Reason.WAVE_OF_KILLS)
# These too, for an array, or where the family has yet to show what it uses.
PRICED_REASONS = (Reason.CAPPED, Reason.FITS, Reason.OVER_BUDGET, Reason.TOO_MUCH_AT_STAKE)
# A loan waits only for a forecast that shows room for one.
LOAN_REASONS = (Reason.NO_MODEL, Reason.STALE_INGEST, Reason.FITS)
# One draw decides for a whole array, so a larger one would give up many jobs for a single sample.
MOST_CONTROL_TASKS = 20


def decide(request: Request, forecast: Forecast, policy: Policy) -> Decision:
    decision = _decide_limits(request, forecast, policy)
    if policy.settings.energy_mode == "off" or request.waiting:
        return decision
    return decision._replace(frequency=decide_frequency(request, forecast, policy))


def _decide_limits(request: Request, forecast: Forecast, policy: Policy) -> Decision:
    if reason := whole_job_reason(request, policy):
        return Decision.unchanged(reason)
    assert policy.allowance
    if request.waiting:
        return Decision(_late_choice(request, forecast, policy, policy.allowance), Choice(Reason.FITS))
    memory = _choose(MEMORY, request, forecast, policy, policy.allowance)
    decision = Decision(memory, _choose(TIME, request, forecast, policy, policy.allowance))
    if policy.in_control_group and request.tasks <= MOST_CONTROL_TASKS:
        # Only jobs that would have changed join the control group, so that it compares with those that did.
        return Decision.unchanged(Reason.CONTROL) if decision.changes_job else decision
    if _may_size_late(decision.memory.reason, request, forecast, policy, policy.allowance):
        awaits_loan = nodes_lend(policy, policy.allowance)
        return Decision(replace(decision.memory, may_size_late=True, awaits_loan=awaits_loan), decision.time)
    return decision


def _may_size_late(reason: Reason, request: Request, forecast: Forecast, policy: Policy, allowance: Allowance) -> bool:
    is_unsettled = request.tasks > 1 or forecast.past[MEMORY].family_runs < WINDOW_RUNS
    if allowance.has_memory_quota:
        return False
    # The queue will not show a job's traits again, so those that bar a size are checked now.
    if nodes_lend(policy, allowance):
        return reason in LOAN_REASONS and is_unsettled and not loan_barred(request, policy)
    if not (reason in PASSING_REASONS or (reason in PRICED_REASONS and is_unsettled)):
        return False
    if any(policy.outgrown) or exempt_for(EXEMPTIONS[MEMORY], request, policy):
        return False
    return policy.settings.memory.cap and not rerun_barred(request, policy)


def _late_choice(request: Request, forecast: Forecast, policy: Policy, allowance: Allowance) -> Choice:
    if allowance.has_memory_quota:
        return Choice(Reason.MEMORY_QUOTA)
    # The job was found fit for either a loan or a hard cap, and lending may have started or stopped since.
    if (AWAITS_LOAN in request.traits) != nodes_lend(policy, allowance):
        return Choice(Reason.NOT_RERUNNABLE)
    choice = _choose(MEMORY, request, forecast, policy, allowance)
    return Choice(Reason.FITS) if choice.reason is Reason.RAISED else choice


def _choose(resource: Resource, request: Request, forecast: Forecast, policy: Policy, allowance: Allowance) -> Choice:
    time_is_soft = policy.settings.time.soft and policy.site.time_min_is_soft
    case = Case(
        resource=resource,
        request=request,
        asked=(request.asked_mib, request.time_limit_s)[resource] or 0,
        forecast=forecast,
        policy=policy,
        allowance=allowance,
        is_soft=nodes_lend(policy, allowance) if resource is MEMORY else time_is_soft,
    )
    for step in STEPS[resource]:
        if choice := step(case):
            return choice
    raise AssertionError("the last step always chooses")


def nodes_lend(policy: Policy, allowance: Allowance) -> bool:
    return policy.settings.memory.lend and allowance.nodes_lend


def not_scheduled(case: Case) -> Choice | None:
    return None if case.policy.site.memory_scheduled else Choice(Reason.NOT_SCHEDULED)


def no_request(case: Case) -> Choice | None:
    per_gpu = case.resource is MEMORY and Reason.MEMORY_PER_GPU in case.request.traits
    return None if case.asked else Choice(Reason.MEMORY_PER_GPU if per_gpu else Reason.NO_REQUEST)


def time_quota(case: Case) -> Choice | None:
    return Choice(Reason.TIME_QUOTA) if case.allowance.has_time_quota else None


def lend(case: Case) -> Choice | None:
    return loan(case.request, case.asked, case.forecast, case.policy, case.allowance) if case.is_soft else None


def no_evidence(case: Case) -> Choice | None:
    if case.goes_by_forecast and not (case.curve and case.has_history):
        return Choice(Reason.LITTLE_HISTORY if case.curve else Reason.NO_MODEL)
    return None


def running_minutes(case: Case) -> Choice | None:
    return Choice(Reason.TIME_QUOTA) if case.allowance.limits_running_minutes else None


def cap_memory(case: Case) -> Choice:
    return memory_cap(case.request, case.asked, case.forecast, case.policy, case.allowance)


# For each resource, the first step that gives a choice decides.
STEPS: dict[Resource, tuple[Callable[[Case], Choice | None], ...]] = {
    MEMORY: (not_scheduled, exempt, no_request, raise_limit, lend, no_evidence, cap_is_unsafe, cap_memory),
    TIME: (exempt, no_request, time_quota, raise_limit, running_minutes, plan, no_evidence, cap_is_unsafe, cap_time),
}
