"""Reads from the store how recent jobs ended, for the engine."""

from collections.abc import Iterator

import sqlalchemy as sa

from feature_store.db.decided_runs import read_decided_runs
from feature_store.db.schema import HAS_SUBMIT_FACTS, events, features, runs
from feature_store.journal.records import EventKind
from feature_store.units import DAY
from job_submit.policy.outcomes import WINDOW_DAYS, WINDOW_JOBS, Ending, Spending, ending_of
from job_submit.policy.reasons import Reason
from job_submit.policy.request import TRAIT_LASTS_S


def window_start(connection: sa.Connection, cluster: str) -> int:
    """Early enough for every ending that the budget's window holds."""
    ends = sa.select(runs.c.end_time).where(runs.c.cluster == cluster).order_by(runs.c.end_time.desc()).limit(1)
    latest, enough = (connection.scalar(ends.offset(jobs)) or 0 for jobs in (0, WINDOW_JOBS))
    return min(latest - WINDOW_DAYS * DAY, enough) // DAY * DAY


def accounted_endings(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> Iterator[Ending]:
    for decided in read_decided_runs(connection, *conditions, order=runs.c.end_time):
        yield ending_of(decided.run, decided.run.token or "", decided.memory_mib, decided.time_limit_s, decided.lent)


def reported_kills(connection: sa.Connection, cluster: str, since: float) -> Iterator[Ending]:
    """The epilog reports a kill at once, well before ingest does."""
    kills = events.c.kind.in_([EventKind.RESCUED, EventKind.KILLED])
    for event in connection.execute(
        sa.select(events).where(events.c.cluster == cluster, events.c.time >= since, kills)
    ):
        lost = event.core_seconds
        spending = Spending(jobs=1, measured_jobs=1, killed=1, core_seconds=lost, core_seconds_lost=lost)
        yield Ending(
            token=event.token,
            job_id=event.job_id,
            user=event.user,
            family=event.family,
            time=event.time,
            spending=spending,
        )


def event_counts(connection: sa.Connection, cluster: str, since: float) -> dict[str, int]:
    query = sa.select(events.c.kind, sa.func.count()).group_by(events.c.kind)
    counts = connection.execute(query.where(events.c.cluster == cluster, events.c.time >= since)).all()
    return {kind.value: 0 for kind in EventKind} | dict(counts)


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
