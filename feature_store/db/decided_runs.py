"""Reads runs, each with the limits that its decision gave it, or in shadow mode would have."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from feature_store.db.schema import decisions, runs
from feature_store.records import CAPPED_BELOW, Run

_run, _decision = runs.c, decisions.c
_IN_SHADOW = _decision.mode == "shadow"
_CAPPED = (_run.applied_memory_mib > 0) & (_run.applied_memory_mib < CAPPED_BELOW * _run.requested_memory_mib)
_GIVEN, _ASKED = (sa.cast(sa.func.nullif(mib, 0), sa.Double) for mib in _decision["memory_mib", "requested_memory_mib"])

DECIDED_RUNS = runs.outerjoin(decisions, _decision.token == _run.token)
# The decision's memory as a multiple of the request.
MEMORY_SHARE = sa.func.coalesce(_GIVEN / _ASKED, 1)
MEMORY_MIB = sa.case(
    (_IN_SHADOW, _run.requested_memory_mib * MEMORY_SHARE),
    (_CAPPED | (MEMORY_SHARE > 1), _run.applied_memory_mib),
    else_=_run.requested_memory_mib,
)
TIME_LIMIT_S = sa.func.coalesce(
    _decision.planned_time_s,
    sa.case((_IN_SHADOW & (_run.time_limit_s > 0), _decision.time_limit_s), else_=_run.applied_time_limit_s),
    _run.time_limit_s,
)
# A job that was sized while it waited has the decision of its submission, whose marker says what kind of size it got.
# A job that got its own request back has no loan.
LENT = (_decision.lent | _decision.marker.contains(":lent")) & (_run.requested_memory_mib > MEMORY_MIB)
# As Run.paused_s.
RUN_PAUSED_S = _run.end_time - _run.start_time - _run.elapsed_s
# As Run.killed_by_cap.
KILLED_BY_CAP = _CAPPED & (_run.killed_at_mib != _run.requested_memory_mib)


class DecidedRun(Struct, frozen=True, gc=False, kw_only=True):
    run: Run
    memory_mib: float | None
    time_limit_s: int | None
    lent: bool


def read_decided_runs(
    connection: sa.Connection, *conditions: sa.ColumnElement[bool], order: sa.Column[Any]
) -> Iterator[DecidedRun]:
    query = sa.select(MEMORY_MIB, TIME_LIMIT_S, LENT, *_run[Run.__struct_fields__]).select_from(DECIDED_RUNS)
    with connection.execute(query.where(*conditions).order_by(order), execution_options={"yield_per": 5000}) as rows:
        for memory_mib, time_limit_s, lent, *fields in rows:
            yield DecidedRun(run=Run(*fields), memory_mib=memory_mib, time_limit_s=time_limit_s, lent=bool(lent))
