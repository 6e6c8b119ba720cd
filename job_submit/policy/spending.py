"""Reads from the store how much of the risk budget has been spent, and what is known of single families."""

import sqlalchemy as sa
from msgspec.structs import replace

from feature_store.log_records import HARM_EVENTS, EventKind
from feature_store.records import CAPPED_BELOW
from feature_store.schema import HAS_SUBMIT_FACTS, events, features, runs
from job_submit.policy.budget import WINDOW_RUNS, WINDOW_S, Spending
from job_submit.policy.ledger import TRAIT_LASTS_S
from job_submit.policy.reasons import Reason


def _total(value: sa.ColumnElement[int] | int, condition: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
    return sa.func.coalesce(sa.func.sum(sa.case((condition, value), else_=0)), 0)


def window_start(connection: sa.Connection, cluster: str, now: float) -> int:
    ends = sa.select(runs.c.end_time).where(runs.c.cluster == cluster).order_by(runs.c.end_time.desc())
    return min(int(now) - WINDOW_S, connection.scalar(ends.offset(WINDOW_RUNS).limit(1)) or 0)


def accounted_spending(connection: sa.Connection, cluster: str, since: int) -> Spending:
    core_seconds = runs.c.cpus * runs.c.elapsed_s
    out_of_memory = runs.c.killed_at_mib.is_not(None)
    measured = runs.c.peak_memory_mib.is_not(None) | out_of_memory
    time_capped = runs.c.applied_time_limit_s < runs.c.time_limit_s
    killed = out_of_memory & (runs.c.applied_memory_mib < CAPPED_BELOW * runs.c.requested_memory_mib)
    query = sa.select(
        _total(1, measured),
        _total(core_seconds, measured),
        sa.func.count(),
        _total(1, killed),
        _total(core_seconds, killed),
        _total(1, time_capped & (runs.c.elapsed_s > runs.c.applied_time_limit_s)),
    ).where(runs.c.cluster == cluster, runs.c.end_time >= since)
    return Spending(*map(int, connection.execute(query).one()))


def event_totals(connection: sa.Connection, cluster: str, since: int) -> dict[str, tuple[int, int]]:
    """By kind: how many events, and the core-seconds that they cost."""
    query = sa.select(events.c.kind, sa.func.count(), sa.func.sum(events.c.core_seconds)).group_by(events.c.kind)
    rows = connection.execute(query.where(events.c.cluster == cluster, events.c.time >= since))
    return {kind.value: (0, 0) for kind in EventKind} | {kind: (count, int(lost)) for kind, count, lost in rows}


def with_reported_kills(accounted: Spending, totals: dict[str, tuple[int, int]]) -> Spending:
    """The epilog reports a kill at once, well before ingest does."""
    count, lost = map(sum, zip(totals[EventKind.RESCUED], totals[EventKind.KILLED], strict=True))
    return replace(
        accounted, killed=max(accounted.killed, count), core_seconds_lost=max(accounted.core_seconds_lost, lost)
    )


def families_by_trait(connection: sa.Connection, cluster: str) -> dict[str, frozenset[int]]:
    """The families whose recent runs had --signal or --deadline on the command line."""
    facts = (runs.c.family, runs.c.uses_signal, runs.c.has_deadline)
    used = sa.select(*facts, sa.func.max(runs.c.end_time).label("last_end_time")).group_by(*facts)
    latest = used.where(runs.c.cluster == cluster, HAS_SUBMIT_FACTS).subquery()
    outdated = sa.exists().where(
        features.c.cluster == cluster,
        features.c.key == latest.c.family,
        features.c.last_end_time > latest.c.last_end_time + TRAIT_LASTS_S,
    )
    rows = connection.execute(sa.select(latest).where(~outdated)).all()
    return {
        Reason.SIGNAL.value: frozenset(row.family for row in rows if row.uses_signal),
        Reason.DEADLINE.value: frozenset(row.family for row in rows if row.has_deadline),
    }


def harmed_families(connection: sa.Connection, cluster: str, since: float) -> dict[int, float]:
    reported = sa.select(events.c.family, sa.func.max(events.c.time)).group_by(events.c.family)
    reported = reported.where(events.c.cluster == cluster, events.c.time >= since, events.c.kind.in_(HARM_EVENTS))
    return dict(connection.execute(reported).all())
