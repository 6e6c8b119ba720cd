"""The banker's rule, which says whether a job with a loan may grow. The agent and the replay both use it."""

from collections.abc import Iterable
from typing import NamedTuple


class Claim(NamedTuple):
    """One job that has begun on a node. All figures are in one unit."""

    request: float
    # What it may hold now. An unchanged job is always granted its request.
    granted: float
    # The part of that which may outlive the job, such as its files in /dev/shm.
    kept: float = 0


def can_all_finish(room: float, claims: Iterable[Claim]) -> bool:
    """Whether the jobs fit now, and could finish one after another, each at its whole request.

    A job may begin or grow only if this holds afterwards. Then some job can always finish, and none need be killed.
    Lowering a grant never breaks it, and nor does raising one to its request where that fits in the free memory.
    """
    by_need = sorted(claims, key=lambda claim: claim.request - claim.granted)
    free = room - sum(claim.granted for claim in by_need)
    for claim in by_need:
        if claim.request - claim.granted > free:
            return False
        free += claim.granted - claim.kept
    return True
