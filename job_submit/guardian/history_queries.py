"""Reads from the store how recent jobs ended, for the engine."""

from collections.abc import Iterator

import sqlalchemy as sa

from feature_store.db.decided_runs import read_decided_runs
from feature_store.db.schema import HAS_SUBMIT_FACTS, events, features, runs
from feature_store.journal.records import HARM_EVENTS, Event, EventKind
from feature_store.units import DAY
from job_submit.policy.outcomes import WINDOW_DAYS, WINDOW_JOBS, Ending, ending_of
from job_submit.policy.reasons import Reason
from job_submit.policy.traits import TRAIT_LASTS_S


def window_start(connection: sa.Connection, cluster: str) -> int:
    """Early enough for every ending that the budget's window holds."""
    ends = sa.select(runs.c.end_time).where(runs.c.cluster == cluster).order_by(runs.c.end_time.desc()).limit(1)
    latest, enough = (connection.scalar(ends.offset(jobs)) or 0 for jobs in (0, WINDOW_JOBS))
    return min(latest - WINDOW_DAYS * DAY, enough) // DAY * DAY


def accounted_endings(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> Iterator[Ending]:
    for decided in read_decided_runs(connection, *conditions, order=runs.c.end_time):
        yield ending_of(decided.run, decided.run.token or "", decided.memory_mib, decided.time_limit_s, decided.lent)


def harm_events(connection: sa.Connection, cluster: str, since: float) -> Iterator[Event]:
    """The epilog reports harm at once, well before ingest does."""
    query = sa.select(*(events.c[name] for name in Event.__struct_fields__)).order_by(events.c.time)
    harm = (events.c.cluster == cluster, events.c.time >= since, events.c.kind.in_(HARM_EVENTS))
    return (Event(*row) for row in connection.execute(query.where(*harm)))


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
