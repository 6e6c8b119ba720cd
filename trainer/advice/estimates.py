"""What to tell a job's owner of its memory and time.

A model answers only up to about the request, and has not seen a family under a request that it never made. So where
the request says nothing of the job, the model is asked about the request that the family usually makes.
"""

from collections.abc import Callable, Sequence
from math import ceil, isnan
from typing import NamedTuple

from msgspec.structs import replace

from feature_store.records import Run
from feature_store.request import Request
from feature_store.resource import MEMORY, RESOURCES, Resource
from trainer.features.job import UNKNOWN_MIB, UNLIMITED_S
from trainer.features.size_model import Basis, Method
from trainer.model.curve import USUAL_USE
from trainer.model.forecast import Forecast
from trainer.model.model import Model

# A request is called safe if this share of such jobs stay within it.
SAFE_SHARE = 0.98
ForecastOf = Callable[[Request], Forecast]


class Estimate(NamedTuple):
    likely: float
    safe: float
    basis: Basis
    # That the job's own request is too small. It is 0 where the model of failure is left to judge that request.
    chance_short: float = 0


def _asked(job: Request, resource: Resource) -> float | None:
    """MiB on all nodes, or seconds."""
    return (job.memory_mib and job.memory_mib * job.nodes) if resource is MEMORY else job.time_limit_s


def _asked_or_assumed(job: Request, resource: Resource) -> float:
    return _asked(job, resource) or (UNKNOWN_MIB * job.nodes if resource is MEMORY else UNLIMITED_S)


def with_usual_request(job: Request, family: Sequence[Run], forecast_of: ForecastOf) -> Request:
    """`family` has the latest runs, newest first."""
    if family and job.cpus not in {run.requested_cpus for run in family}:
        job = replace(job, cpus=family[0].requested_cpus)
    usual = job
    for resource, past in zip(RESOURCES, forecast_of(job).past, strict=True):
        asked, largest = _asked(job, resource), past.family_max * _asked_or_assumed(job, resource)
        earlier = [(request, run.size_hints) for run in family if (request := _asked(run.request, resource))]
        was_tried = asked and any(request <= asked and hints == job.size_hints for request, hints in earlier)
        if isnan(largest) or (asked and isnan(past.steady_max) and (was_tried or largest <= asked)):
            continue
        size = earlier[0][0] if earlier else None
        # A family that dies at its request has used exactly that much, give or take rounding.
        if size and size < 0.99 * largest:
            size = 2 * largest
        if resource is MEMORY:
            usual = replace(usual, asked_mib=size and size / job.nodes)
        else:
            usual = replace(usual, time_limit_s=size and ceil(size))
    return usual


def estimate(
    resource: Resource, job: Request, usual: Request, model: Model, forecast_of: ForecastOf
) -> Estimate | None:
    """Memory is per node. None if the owner's runs say nothing of this resource."""
    expected = forecast_of(usual)
    curve, past = expected.curves[resource], expected.past[resource]
    if curve is None or not past.user_runs or past.unmeasured:
        return None
    usual_use = float(model.features.value(expected.inputs[resource], USUAL_USE))
    likely, safe = curve.quantile(0.5, usual_use), curve.quantile(SAFE_SHARE, usual_use)
    request, own = _asked_or_assumed(usual, resource), _asked(job, resource)
    unit = request / job.nodes if resource is MEMORY else request
    # At worst, memory grows in proportion as CPUs are added, and time as they are taken away.
    growth = max(1, job.cpus / usual.cpus if resource is MEMORY else usual.cpus / job.cpus)
    return Estimate(
        likely=unit * likely,
        safe=unit * growth * (max(safe, past.short_need) if past.proven_short else safe),
        basis=Basis(Method.MODEL, int(past.family_runs)),
        chance_short=1 - curve.share_within(own / request, usual_use) if own and own < request else 0,
    )
