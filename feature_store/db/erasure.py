"""Removes data from the store: what is past its retention, or one user's."""

import sqlalchemy as sa

from feature_store.db.clusters import names_with_history
from feature_store.db.feature_table import rebuild_features
from feature_store.db.schema import decisions, digests, events, node_reports, runs
from feature_store.db.store import set_aside_file
from feature_store.journal.set_aside import drop_of_user, drop_older
from feature_store.units import DAY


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


def remove_user(connection: sa.Connection, user: str) -> tuple[int, int]:
    """Returns how many runs and decisions were removed."""
    if path := set_aside_file(connection):
        drop_of_user(path, user)
    for table in (events, digests, node_reports):
        connection.execute(sa.delete(table).where(table.c.user == user))
    decided = connection.execute(sa.delete(decisions).where(decisions.c.user == user)).rowcount
    return _remove_runs(connection, runs.c.user == user), decided


def _remove_runs(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> int:
    owners = connection.execute(sa.select(runs.c.cluster, runs.c.user).where(condition).distinct()).all()
    removed = connection.execute(sa.delete(runs).where(condition)).rowcount
    for cluster in sorted({cluster for cluster, _ in owners}):
        rebuild_features(connection, cluster, [user for name, user in owners if name == cluster])
    return removed
