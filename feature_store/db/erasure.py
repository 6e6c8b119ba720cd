"""Removes data from the store: what is past its retention, or one user's."""

import sqlalchemy as sa

from feature_store.db.clusters import names_with_history, write_state
from feature_store.db.feature_table import rebuild_features
from feature_store.db.forgotten import add_forgotten
from feature_store.db.schema import clusters, decisions, digests, events, node_reports, runs
from feature_store.db.store import Store, set_aside_file
from feature_store.journal.set_aside import drop_of_user, drop_older
from feature_store.units import DAY

# A report waits at least this long for its run, since the job may still be running on other nodes.
LONGEST_WAIT_FOR_RUN_S = 90 * DAY


def remove_expired(connection: sa.Connection, retention_s: int, now: float, cluster: str | None) -> int:
    # Whole days, so that features are rebuilt once a day and not at every ingest.
    cutoff = int(now - retention_s) // DAY * DAY
    if path := set_aside_file(connection):
        drop_older(path, cutoff)
    mine = [cluster] if cluster else names_with_history(connection)
    for table in (decisions, events):
        connection.execute(sa.delete(table).where(table.c.cluster.in_(mine), table.c.time < cutoff))
    connection.execute(
        sa.delete(node_reports).where(node_reports.c.cluster.in_(mine), node_reports.c.end_time < cutoff)
    )
    return _remove_runs(connection, runs.c.cluster.in_(mine) & (runs.c.end_time < cutoff))


def remove_expired_reports(connection: sa.Connection, retention_s: int, now: float, cluster: str | None) -> int:
    """Their runs keep the figures that they took from them."""
    cutoff, report, other = int(now - retention_s), node_reports.c, node_reports.alias().c
    # A run's reports go together, so that its figures are never worked out again from only some of them.
    of_same_run = (other[name] == report[name] for name in ("cluster", "job_id", "submit_time"))
    expired = sa.delete(node_reports).where(
        report.cluster.in_([cluster] if cluster else names_with_history(connection)),
        report.expires == sa.true(),
        report.end_time < cutoff,
        report.job_id.is_not(None) | (report.end_time < int(now - LONGEST_WAIT_FOR_RUN_S)),
        ~sa.exists().where(other.raw_job_id == report.raw_job_id, *of_same_run, other.end_time >= cutoff),
    )
    return connection.execute(expired).rowcount


def forget_user(store: Store, user: str, now: float) -> tuple[int, int]:
    """Removes the user for good. Returns how many runs and decisions there were."""
    # Committed first, so that no writer adds to what is being removed.
    with store.transaction() as connection:
        # An export from another time zone can have runs that seem to lie ahead.
        latest = connection.scalar(sa.select(sa.func.max(runs.c.submit_time)).where(runs.c.user == user))
        add_forgotten(connection, user, max(int(now), latest or 0))
    with store.transaction() as connection:
        return remove_user(connection, user)


def remove_user(connection: sa.Connection, user: str) -> tuple[int, int]:
    """Returns how many runs and decisions were removed."""
    if path := set_aside_file(connection):
        drop_of_user(path, user)
    # Servers then work out afresh what they hold, which can name a user who has only events.
    for cluster in connection.scalars(sa.select(clusters.c.cluster).order_by(clusters.c.cluster)).all():
        write_state(connection, cluster, features_generation=clusters.c.features_generation + 1)
    for table in (events, digests, node_reports):
        connection.execute(sa.delete(table).where(table.c.user == user))
    decided = connection.execute(sa.delete(decisions).where(decisions.c.user == user)).rowcount
    return _remove_runs(connection, runs.c.user == user), decided


def _remove_runs(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> int:
    owners = connection.execute(sa.select(*runs.c["cluster", "user", "program"]).where(condition).distinct()).all()
    removed = connection.execute(sa.delete(runs).where(condition)).rowcount
    for cluster in sorted({row.cluster for row in owners}):
        rows = [row for row in owners if row.cluster == cluster]
        rebuild_features(connection, cluster, list({row.user for row in rows}), list({row.program for row in rows}))
    return removed
