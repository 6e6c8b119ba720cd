"""The live site's runs, each with the limits that its decision gave it."""

from collections.abc import Sequence

import sqlalchemy as sa

from feature_store.features import MEMORY
from feature_store.records import Run
from feature_store.schema import decisions, runs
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
    decided = decisions.c["mode", "reason", "requested_memory_mib", "memory_mib", "time_limit_s", "evidence"]
    query = sa.select(*decided, *(runs.c[name] for name in Run.__struct_fields__)).where(*conditions)
    query = query.select_from(runs.outerjoin(decisions, decisions.c.token == runs.c.token)).order_by(runs.c.submit_time)
    jobs, shadow = [], 0
    first_runs: set[tuple[str, str]] = set()
    for mode, reason, asked_mib, given_mib, given_s, evidence, *fields in connection.execute(
        query, execution_options={"yield_per": 5000}
    ):
        run = Run(*fields)
        if run.token:
            # The cost of a rerun is charged to the run that was killed.
            if (run.token, run.job_id) in first_runs:
                continue
            first_runs.add((run.token, run.job_id))
        share = given_mib / asked_mib if given_mib and asked_mib else 1
        memory_mib, time_limit_s = run.requested_memory_mib, run.applied_time_limit_s or run.time_limit_s
        if mode == "shadow":
            shadow += 1
            memory_mib, time_limit_s = memory_mib and memory_mib * share, time_limit_s and (given_s or time_limit_s)
        elif run.memory_capped or share > 1:
            memory_mib = run.applied_memory_mib
        chance = unpack_evidence(evidence).chance_above(MEMORY, share) if evidence and share < 1 else 0
        jobs.append(Fitted(run, memory_mib, time_limit_s, reason or UNDECIDED, chance or 0))
    return jobs, shadow
