"""A job as its features see it: its own request, and the summaries of the groups of past runs that it belongs to."""

from array import array
from enum import IntEnum
from math import log, nan
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from feature_store.features.families import USUAL_GROUPS, hint_logarithms
from feature_store.features.sizes_seen import unpack_sizes_seen
from feature_store.features.summaries import NO_SUMMARY, Summary, unpack_summaries
from feature_store.request import Request
from feature_store.resource import MEMORY, RESOURCES, Resource
from feature_store.units import DAY
from trainer.features.size_model import Basis, ProvenModel, unpack_models
from trainer.features.size_scaling import beyond_sizes_seen, restated

# Stand-ins for a request that is unlimited or unknown. Such a request is never changed.
UNLIMITED_S, UNKNOWN_MIB = 7 * DAY, 1024
# A family is steady if it has so many recent runs, all within this factor.
STEADY_RUNS, STEADY_SPREAD = 8, log(1.5)
_SIZES_AT = USUAL_GROUPS * len(NO_SUMMARY)


class Group(IntEnum):
    # In the order of families.keys_of.
    USER = 0
    USER_AND_CPUS = 1
    USER_AND_REQUEST = 2
    FAMILY = 3
    EXACT_NAME = 4
    FAMILY_AND_REQUEST = 5
    FAMILY_SCRIPT_AND_REQUEST = 6
    USER_AND_SCRIPT = 7
    # The only one with other users' runs.
    PROGRAM = 8
    # The narrowest of those that has at least so many runs with a known use.
    SIMILAR_1 = 9
    SIMILAR_2 = 10
    SIMILAR_3 = 11
    SIMILAR_5 = 12

    @property
    def words(self) -> str:
        if self >= Group.SIMILAR_1:
            return "most similar jobs"
        return self.name.lower().replace("_", " ").replace("cpus", "CPUs")


_NARROW_FIRST = itemgetter(
    *(Group.FAMILY_SCRIPT_AND_REQUEST, Group.FAMILY_AND_REQUEST, Group.EXACT_NAME, Group.FAMILY),
    *(Group.USER_AND_SCRIPT, Group.PROGRAM, Group.USER_AND_REQUEST, Group.USER_AND_CPUS),
)


class Job(Struct, frozen=True, gc=False):
    """For one resource. Sizes are logarithms, as in summaries."""

    resource: Resource
    # Sizes are measured from this.
    request: float
    # The family's own runs settle what the job will use, so what it asks for is hidden from the model.
    is_settled: bool
    memory: float
    time: float
    cpus: float
    now: float
    # One for each Group.
    groups: list[Summary]
    # The size model that restated the groups' runs, if any did.
    basis: Basis | None = None


def jobs_of(submission: Request, stored_summaries: bytes, now: float, size_models: bytes = b"") -> list[Job]:
    """One for each resource."""
    mib, seconds = (submission.memory_mib or UNKNOWN_MIB) * submission.nodes, submission.time_limit_s or UNLIMITED_S
    memory, time, cpus = log(mib), log(seconds), log(submission.cpus or 1)
    summaries, jobs = unpack_summaries(stored_summaries[:_SIZES_AT]), []
    hints = hint_logarithms(submission.size_hints).values()
    seen = unpack_sizes_seen(stored_summaries[_SIZES_AT:], len(hints)) if hints else []
    # A model that has not seen the latest runs could hide a kill.
    models = [each for each in unpack_models(size_models) if not seen or each.last_end >= seen[0].runs.last_end]
    # Rounded as stored sizes are, so that a use or an earlier request can equal this request exactly.
    for resource, request in zip(RESOURCES, array("f", (memory, time)), strict=True):
        groups, basis = summaries[resource::2], None
        if sized := _by_size_model(submission, resource, models, groups, request):
            groups, basis = sized
        elif seen:
            groups = beyond_sizes_seen(groups, seen[resource], hints)
        job = Job(
            resource=resource,
            request=request,
            is_settled=_is_steady(groups),
            memory=memory,
            time=time,
            cpus=cpus,
            now=now,
            groups=_with_most_similar(groups),
            basis=basis,
        )
        jobs.append(job)
    return jobs


def _by_size_model(
    submission: Request, resource: Resource, models: list[ProvenModel], groups: list[Summary], request: float
) -> tuple[list[Summary], Basis] | None:
    """The groups as if each run had missed the model's figure for this job by as much as it missed its own."""
    for proven in models:
        if proven.model.resource is resource and (expected := proven.model.expected(submission)):
            errors = unpack_summaries(proven.errors)[resource]
            use = expected.cautious + (log(submission.nodes) if resource is MEMORY else 0)
            if errors.count:
                return restated(groups, errors, use, expected.doubt, request), proven.model.basis
    return None


def _is_steady(groups: list[Summary]) -> bool:
    family = groups[Group.FAMILY]
    # Use may follow the CPUs. Runs that were stopped at their request are alike only because of that request.
    same_cpus = groups[Group.USER_AND_CPUS].last_end >= family.last_end
    return family.count >= STEADY_RUNS and family.spread <= STEADY_SPREAD and same_cpus and not family.overused


def without_request(job: Job) -> Job:
    """The job as a model sees it."""
    if not job.is_settled:
        return job
    user, user_and_cpus, _, family, exact_name = (
        replace(runs, last_ratio=nan, mean_ratio=nan, max_ratio=nan, long_max_ratio=nan, last_request=nan)
        for runs in job.groups[: Group.FAMILY_AND_REQUEST]
    )
    groups = _with_most_similar([user, user_and_cpus, family, family, exact_name, *[family] * 4])
    return replace(job, memory=nan, time=nan, groups=groups)


def _with_most_similar(groups: list[Summary]) -> list[Summary]:
    narrow_first = list(_NARROW_FIRST(groups))
    for runs in (1, 2, 3, 5):
        while narrow_first and narrow_first[0].count < runs:
            del narrow_first[0]
        groups.append(narrow_first[0] if narrow_first else groups[Group.USER])
    return groups
