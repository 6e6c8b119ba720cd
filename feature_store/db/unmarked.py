"""Finds the decision of a job that was left as it was, and so carries no marker.

The hook knows no job id, but Slurm stamps a job with the time just after the hook has returned.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from feature_store.db.schema import decisions
from feature_store.db.store import rows_among
from feature_store.marker import PLAIN_LENGTH

# How long a busy slurmctld may take from the hook to the job's record.
LONGEST_GAP_S = 10


class UnmarkedJob(NamedTuple):
    # As sbatch printed it.
    job_id: str
    submit_time: int
    user: str
    name: str
    time_limit_s: int | None


# The closest likeness first. Accounting can garble a name, and an owner can change either.
_LIKENESSES: tuple[Callable[[Any], object], ...] = (
    lambda each: (each.user, each.name, each.time_limit_s),
    lambda each: (each.user, each.name),
    lambda each: (each.user, each.time_limit_s),
)


def link_unmarked(connection: sa.Connection, cluster: str, jobs: Sequence[UnmarkedJob]) -> set[str]:
    """Gives decisions the ids of these jobs, which must have no decision yet. Returns the ids that it gave."""
    if not jobs:
        return set()
    times = [job.submit_time for job in jobs]
    asked_s = decisions.c.requested_time_limit_s.label("time_limit_s")
    # A decision to change a job that has no marker came too late, or was for a job that Slurm rejected.
    query = sa.select(*decisions.c["token", "time", "user", "name"], asked_s).where(
        decisions.c.cluster == cluster,
        decisions.c.time.between(min(times) - LONGEST_GAP_S, max(times) + 1),
        decisions.c.job_id.is_(None),
        sa.func.length(decisions.c.marker) == PLAIN_LENGTH,
    )
    rows = rows_among(connection, query, decisions.c.user, list({job.user for job in jobs}))
    if pairs := pair_up(jobs, sorted(rows, key=lambda row: row.time)):
        update = sa.update(decisions).where(decisions.c.token == sa.bindparam("of"), decisions.c.job_id.is_(None))
        connection.execute(update, [{"of": token, "job_id": pairs[token]} for token in sorted(pairs)])
    return set(pairs.values())


def pair_up(jobs: Sequence[UnmarkedJob], oldest_first: Sequence[Any]) -> dict[str, str]:
    """Job ids by token. Each job takes the last decision before it, which passes over one for a --test-only."""
    pairs: dict[str, str] = {}
    left = sorted(jobs, key=lambda job: (job.submit_time, [*map(int, re.findall(r"\d+", job.job_id))]), reverse=True)
    for likeness in _LIKENESSES:
        stacks = defaultdict[object, list[Any]](list)
        for decision in oldest_first:
            if decision.token not in pairs:
                stacks[likeness(decision)].append(decision)
        unpaired = []
        for job in left:
            stack = stacks[likeness(job)]
            while stack and stack[-1].time >= job.submit_time + 1:
                stack.pop()
            if stack and stack[-1].time > job.submit_time - LONGEST_GAP_S:
                pairs[stack.pop().token] = job.job_id
            else:
                unpaired.append(job)
        left = unpaired
    return pairs
