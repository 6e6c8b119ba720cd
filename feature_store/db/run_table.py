"""Writes job runs to the store and reads them back."""

from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any

import sqlalchemy as sa
from msgspec.structs import astuple

from feature_store.agent_figures import AGENT_FIELDS
from feature_store.db.schema import runs
from feature_store.db.store import copy_of, insert_new, rows_among, upsert
from feature_store.records import Run, detail_of

_FIELDS = Run.__struct_fields__
_WRITTEN = (*_FIELDS, "detail", "revision", "corrected")
_STREAMED_ROWS = 10_000


def write_runs(connection: sa.Connection, batch: Iterable[Run], cluster: str, revision: int) -> int:
    """Returns how many runs were new, or better known than before. The caller has locked the cluster's row."""
    best: dict[tuple[str, int], tuple[Any, ...]] = {}
    for run in batch:
        key, detail = (run.job_id, run.submit_time), detail_of(run)
        if key not in best or detail > best[key][-3]:
            best[key] = (cluster, *astuple(run)[1:], detail, revision, False)
    stored_ids = sa.select(runs.c.job_id).where(runs.c.cluster == cluster)
    known = {job_id for (job_id,) in rows_among(connection, stored_ids, runs.c.job_id, [job_id for job_id, _ in best])}
    new = insert_new(connection, runs, _WRITTEN, [row for (job_id, _), row in best.items() if job_id not in known])
    return new + upsert(
        connection,
        runs,
        _WRITTEN,
        [row for (job_id, _), row in best.items() if job_id in known],
        update=lambda new: copy_of(_WRITTEN[3:])(new) | _agent_figures_kept(new) | {"corrected": True},
        where=lambda new: new.detail > runs.c.detail,
    )


def _agent_figures_kept(new: Any) -> dict[str, Any]:
    """The reports may have expired, so a fuller copy from accounting must not overwrite what they gave."""
    old = runs.c
    # Agents that saw all of the run as it was known may have seen only part of a wider or longer one.
    stand = old.peak_from_agent & ~new.peak_from_agent & (new.nodes == old.nodes) & (new.elapsed_s <= old.elapsed_s)
    kept: dict[str, Any] = {name: old[name] for name in AGENT_FIELDS}
    kept |= {"peak_trusted": new.killed_at_mib.is_(None), "energy_j": sa.func.coalesce(new.energy_j, old.energy_j)}
    return {name: sa.case((stand, value), else_=new[name]) for name, value in kept.items()}


def read_runs(
    connection: sa.Connection,
    *conditions: sa.ColumnElement[bool],
    order: Iterable[sa.ColumnElement[Any]] = (runs.c.submit_time, runs.c.cluster, runs.c.job_id),
    limit: int | None = None,
) -> Iterator[Run]:
    query = sa.select(*(runs.c[name] for name in _FIELDS)).where(*conditions).order_by(*order).limit(limit)
    with connection.execute(query, execution_options={"yield_per": _STREAMED_ROWS}) as rows:
        yield from starmap(Run, rows)


def latest_runs(connection: sa.Connection, *conditions: sa.ColumnElement[bool], limit: int) -> list[Run]:
    """The runs that ended last, newest first."""
    order = (runs.c.end_time.desc(), runs.c.job_id.desc())
    return list(read_runs(connection, *conditions, order=order, limit=limit))
