"""Chooses the booking of a job with a loan. A miss can only pause the job, so no evidence has to vouch for it."""

from math import ceil

from feature_store.request import Request
from feature_store.resource import MEMORY
from feature_store.slurm.limits import Allowance
from job_submit.policy import pricing
from job_submit.policy.choice import ROUNDING, Choice, Policy
from job_submit.policy.reasons import Reason
from trainer.model.curve import Curve
from trainer.model.forecast import Forecast

# Of the node's memory. A node must keep room for one loan to be taken up, so a few huge loans block each other.
LARGEST_LOAN = 0.25
# A pause would keep a person waiting, hold up a job's other parts, or make it miss its deadline.
_NEVER_PAUSED = (Reason.INTERACTIVE, Reason.ONDEMAND, Reason.HETEROGENEOUS, Reason.SPANS_NODES, Reason.DEADLINE)


def loan_barred(request: Request, policy: Policy) -> Reason | None:
    """Why the job may have no loan, whatever it is expected to use."""
    if not policy.settings.memory.cap:
        return Reason.SWITCHED_OFF
    if request.nodes > 1:
        return Reason.SPANS_NODES
    return next((trait for trait in _NEVER_PAUSED if trait in request.traits), None)


def loan(request: Request, asked: float, forecast: Forecast, policy: Policy, allowance: Allowance) -> Choice:
    memory, curve, price = policy.settings.memory, forecast.curves[MEMORY], policy.terms.borrowing
    if reason := loan_barred(request, policy):
        return Choice(reason)
    if curve is None:
        return Choice(Reason.NO_MODEL)
    # Without accounting, what pauses cost is not known.
    if policy.site.ingest_stale:
        return Choice(Reason.STALE_INGEST)
    if price is None:
        return Choice(Reason.OVER_BUDGET)
    asked_mib = asked * request.units_per_node
    least_mib = max(memory.floor, allowance.min_mib_per_job, asked_mib * (1 - memory.max_cut))
    mib = booking_mib(curve, asked_mib, least_mib, allowance.node_mib, price)
    rounded_mib = next((size for size in policy.size_classes_mib if size >= mib), mib)
    # Slurm reads a limit of 0 as "the whole node", so never round down to it.
    booking = max(1, ceil(rounded_mib / request.least_units_per_node))
    if mib > pricing.LARGEST_CAP * asked_mib or booking >= asked:
        return Choice(Reason.FITS)
    return Choice(Reason.LENT, booking, tasks=request.tasks)


def booking_mib(curve: Curve, asked_mib: float, least_mib: float, node_mib: float, borrowing_price: float) -> float:
    share = pricing.best_booking(curve, borrowing_price, asked_mib / node_mib)
    return max(share * asked_mib / ROUNDING, least_mib, asked_mib - LARGEST_LOAN * node_mib)
