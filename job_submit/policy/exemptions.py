"""The kinds of job that are left as they are."""

from collections.abc import Sequence

from feature_store.request import Request
from feature_store.resource import MEMORY, TIME
from job_submit.policy.choice import Case, Choice, Policy
from job_submit.policy.reasons import Reason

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


def whole_job_reason(request: Request, policy: Policy) -> Reason | None:
    """Why nothing about the job may be changed."""
    if policy.settings.mode == "off":
        return Reason.MODE_OFF
    if policy.site.paused:
        return Reason.PAUSED
    if policy.site.federated:
        return Reason.FEDERATED
    if reason := exempt_for(WHOLE_JOB_EXEMPTIONS, request, policy):
        return reason
    if policy.site.in_control_period and policy.settings.mode == "enforce":
        return Reason.CONTROL_PERIOD
    if policy.allowance is None:
        return Reason.LIMITS_UNKNOWN
    return None if policy.allowance.admits(request) else Reason.OVER_SITE_LIMIT


def exempt_for(reasons: Sequence[Reason], request: Request, policy: Policy) -> Reason | None:
    for reason in reasons if request.traits else ():
        if reason in request.traits and getattr(policy.settings.exempt, reason):
            return reason
    return None


def exempt(case: Case) -> Choice | None:
    reason = exempt_for((SOFT_EXEMPTIONS if case.is_soft else EXEMPTIONS)[case.resource], case.request, case.policy)
    return Choice(reason) if reason else None
