"""What each user's jobs left unused since their last digest, and when that was sent."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from feature_store.db.schema import digests, runs
from feature_store.db.store import upsert
from feature_store.slurm.limits import SiteLimits, frees_no_memory
from feature_store.units import HOUR

# A peak that sampling may have missed is no ground for telling someone to ask for less.
_MEASURED = runs.c.peak_trusted & runs.c.killed_at_mib.is_(None)
_NODE_HOURS = sa.cast(runs.c.elapsed_s, sa.Double) * runs.c.nodes / HOUR
# What slurmfit has freed already, a smaller request would not free again.
_BOOKED_MIB = sa.case(
    (runs.c.applied_memory_mib < runs.c.requested_memory_mib, runs.c.applied_memory_mib),
    else_=runs.c.requested_memory_mib,
)
_UNUSED_MIB = _BOOKED_MIB - runs.c.peak_memory_mib


def use_by_family(
    connection: sa.Connection,
    cluster: str,
    period_s: int,
    limits: SiteLimits | None,
    *conditions: sa.ColumnElement[bool],
) -> Sequence[sa.Row[Any]]:
    """Over the period that ends with the newest run, without the runs that a digest has already covered."""
    newest = connection.scalar(sa.select(sa.func.max(runs.c.end_time)).where(runs.c.cluster == cluster)) or 0
    could_be_freed = _MEASURED & (_UNUSED_MIB > 0) & ~frees_no_memory(runs.c, limits)
    unused = sa.case((could_be_freed, _UNUSED_MIB * _NODE_HOURS / 1024), else_=0.0)
    core_s = sa.cast(runs.c.elapsed_s, sa.Double) * runs.c.cpus
    # A run that one of slurmfit's limits stopped shows its need in its rerun.
    short_of_memory = runs.c.killed_at_mib >= runs.c.requested_memory_mib
    short_of_time = runs.c.timed_out & (runs.c.elapsed_s >= runs.c.time_limit_s)
    columns: list[Any] = [
        runs.c.user,
        runs.c.family,
        sa.func.count().label("runs"),
        sa.func.min(runs.c.end_time).label("first_end_time"),
        sa.func.max(runs.c.end_time).label("last_end_time"),
        sa.func.sum(unused).label("unused_gib_hours"),
        sa.func.max(runs.c.peak_memory_mib).label("peak_memory_mib"),
        sa.func.max(runs.c.killed_at_mib).label("killed_at_mib"),
        sa.func.max(runs.c.elapsed_s).label("elapsed_s"),
        sa.func.count(sa.case((short_of_memory, 1))).label("short_of_memory"),
        sa.func.count(sa.case((short_of_time, 1))).label("short_of_time"),
        sa.func.sum(sa.case((runs.c.cpu_time_s > 0, core_s))).label("core_s"),
        sa.func.sum(sa.cast(runs.c.cpu_time_s, sa.Double)).label("cpu_time_s"),
    ]
    query = sa.select(*columns).select_from(
        runs.outerjoin(digests, (digests.c.cluster == runs.c.cluster) & (digests.c.user == runs.c.user))
    )
    new = (runs.c.end_time > newest - period_s, runs.c.end_time > sa.func.coalesce(digests.c.sent_at, 0))
    query = query.where(runs.c.cluster == cluster, *new, *conditions)
    return connection.execute(query.group_by(runs.c.user, runs.c.family)).all()


def last_sent(connection: sa.Connection, cluster: str) -> dict[str, float]:
    query = sa.select(digests.c.user, digests.c.sent_at).where(digests.c.cluster == cluster)
    return {row.user: row.sent_at for row in connection.execute(query)}


def replace_sent_at(connection: sa.Connection, cluster: str, user: str, old: float, new: float) -> bool:
    """False if the time is no longer `old`, because another controller got there first. 0 is never."""
    upsert(connection, digests, ["cluster", "user", "sent_at"], [(cluster, user, 0.0)])
    unchanged = (digests.c.cluster == cluster, digests.c.user == user, digests.c.sent_at == old)
    return connection.execute(sa.update(digests).where(*unchanged).values(sent_at=new)).rowcount == 1
