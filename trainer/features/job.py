"""A job as its features see it: its own request, and the summaries of the groups of past runs that it belongs to."""

from array import array
from enum import IntEnum
from math import log

from msgspec import Struct

from feature_store.features.summaries import Summary, unpack_summaries
from feature_store.records import Submission
from feature_store.resource import RESOURCES, Resource
from feature_store.units import DAY

# Stand-ins for a request that is unlimited or unknown. Such a request is never changed.
UNLIMITED_S, UNKNOWN_MIB = 7 * DAY, 1024


class Group(IntEnum):
    # In the order of families.keys_of.
    USER = 0
    USER_AND_CPUS = 1
    USER_AND_REQUEST = 2
    FAMILY = 3
    EXACT_NAME = 4
    FAMILY_AND_REQUEST = 5
    # The narrowest of those that has at least so many runs with a known use.
    SIMILAR_1 = 6
    SIMILAR_2 = 7
    SIMILAR_3 = 8
    SIMILAR_5 = 9

    @property
    def words(self) -> str:
        if self >= Group.SIMILAR_1:
            return "most similar jobs"
        return self.name.lower().replace("_", " ").replace("cpus", "CPUs")


class Job(Struct, frozen=True, gc=False):
    """For one resource. Sizes are logarithms, as in summaries."""

    resource: Resource
    request: float
    memory: float
    time: float
    cpus: float
    now: float
    # One for each Group.
    groups: list[Summary]


def jobs_of(submission: Submission, stored_summaries: bytes, now: float) -> list[Job]:
    """One for each resource."""
    mib, seconds = (submission.memory_mib or UNKNOWN_MIB) * submission.nodes, submission.time_limit_s or UNLIMITED_S
    memory, time, cpus = log(mib), log(seconds), log(submission.cpus or 1)
    # Rounded as stored sizes are, so that a use or an earlier request can equal this request exactly.
    requests, summaries = array("f", (memory, time)), unpack_summaries(stored_summaries)
    return [
        Job(
            resource=resource,
            request=requests[resource],
            memory=memory,
            time=time,
            cpus=cpus,
            now=now,
            groups=_with_most_similar(summaries[resource::2]),
        )
        for resource in RESOURCES
    ]


def _with_most_similar(groups: list[Summary]) -> list[Summary]:
    narrow_first = groups[Group.FAMILY_AND_REQUEST : Group.USER : -1]
    for runs in (1, 2, 3, 5):
        while narrow_first and narrow_first[0].count < runs:
            del narrow_first[0]
        groups.append(narrow_first[0] if narrow_first else groups[Group.USER])
    return groups
