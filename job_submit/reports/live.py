"""The live site's runs, each with the limits that its decision gave it."""

from collections.abc import Sequence

import sqlalchemy as sa

from feature_store.db.decided_runs import read_decided_runs
from feature_store.db.schema import runs
from feature_store.resource import MEMORY
from feature_store.units import DAY
from job_submit.replay.scores import Fitted
from job_submit.server.evidence import unpack_evidence

DEFAULT_SPAN_S = 90 * DAY
UNDECIDED = "no_decision"


def default_start(connection: sa.Connection, cluster: str, end: float | None) -> float:
    last = end or connection.scalar(sa.select(sa.func.max(runs.c.end_time)).where(runs.c.cluster == cluster))
    return (last or 0) - DEFAULT_SPAN_S


def decided_runs(connection: sa.Connection, conditions: Sequence[sa.ColumnElement[bool]]) -> tuple[list[Fitted], int]:
    """One for each job, and how many were decided in shadow mode."""
    jobs, shadow = [], 0
    first_runs: set[tuple[str, str]] = set()
    for decided in read_decided_runs(connection, *conditions, order=runs.c.submit_time, with_evidence=True):
        run, share = decided.run, decided.memory_share
        if run.token:
            # The cost of a rerun is charged to the run that was killed.
            if (run.token, run.job_id) in first_runs:
                continue
            first_runs.add((run.token, run.job_id))
        shadow += decided.in_shadow
        curve = unpack_evidence(decided.evidence)[0][MEMORY] if decided.evidence and share < 1 else None
        jobs.append(
            Fitted(
                run=run,
                memory_mib=decided.memory_mib,
                time_limit_s=decided.time_limit_s,
                reason=decided.reason or UNDECIDED,
                kill_chance=curve.chance_above(share) if curve else 0,
            )
        )
    return jobs, shadow
