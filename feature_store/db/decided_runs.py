"""Reads runs, each with the limits that its decision gave it, or in shadow mode would have."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from feature_store.db.schema import decisions, runs
from feature_store.records import Run


class DecidedRun(Struct, frozen=True, gc=False, kw_only=True):
    run: Run
    memory_mib: float | None
    time_limit_s: int | None
    # The decision's memory as a multiple of the request.
    memory_share: float
    lent: bool
    in_shadow: bool
    reason: str | None
    evidence: bytes | None


def read_decided_runs(
    connection: sa.Connection, *conditions: sa.ColumnElement[bool], order: sa.Column[Any], with_evidence: bool = False
) -> Iterator[DecidedRun]:
    decided = decisions.c[
        "mode", "reason", "requested_memory_mib", "memory_mib", "time_limit_s", "lent", "planned_time_s"
    ]
    query = (
        sa.select(*decided, decisions.c.evidence if with_evidence else sa.null(), *runs.c[Run.__struct_fields__])
        .select_from(runs.outerjoin(decisions, decisions.c.token == runs.c.token))
        .where(*conditions)
        .order_by(order)
    )
    with connection.execute(query, execution_options={"yield_per": 5000}) as rows:
        for mode, reason, asked_mib, given_mib, given_s, lent, planned_s, evidence, *fields in rows:
            run, share = Run(*fields), given_mib / asked_mib if given_mib and asked_mib else 1
            memory_mib, time_limit_s = run.requested_memory_mib, run.applied_time_limit_s or run.time_limit_s
            if mode == "shadow":
                memory_mib, time_limit_s = memory_mib and memory_mib * share, time_limit_s and (given_s or time_limit_s)
            elif run.memory_capped or share > 1:
                memory_mib = run.applied_memory_mib
            yield DecidedRun(
                run=run,
                memory_mib=memory_mib,
                time_limit_s=planned_s or time_limit_s,
                # A late size is a hard cap, and a rerun has its own request.
                lent=bool(lent) and (memory_mib or 0) < (run.requested_memory_mib or 0),
                memory_share=share,
                in_shadow=mode == "shadow",
                reason=reason,
                evidence=evidence,
            )
