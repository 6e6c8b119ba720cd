"""Keeps the stored features in step with the stored runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

import sqlalchemy as sa

from feature_store._windows import merged, summarise
from feature_store.clusters import next_revision, read_state, write_state
from feature_store.families import keys_of
from feature_store.features import entry_of, last_end_time
from feature_store.records import Run
from feature_store.run_table import read_runs
from feature_store.schema import features, runs
from feature_store.store import copy_of, rows_among, upsert

# Bounds the memory that a refresh takes.
RUNS_AT_ONCE = 100_000
_STREAMED_ROWS = 10_000
_COLUMNS = ("cluster", "key", "user", "last_end_time", "recent_runs", "summary", "revision")

Progress = Callable[[int], object]


def refresh_features(connection: sa.Connection, cluster: str, progress: Progress = int) -> None:
    """Fold in the runs stored since the last refresh. A window depends only on which runs exist, not on their order."""
    state = read_state(connection, cluster)
    if state.features_revision == state.revision:
        return
    state = next_revision(connection, cluster)
    unseen = (runs.c.cluster == cluster, runs.c.revision > state.features_revision)
    # A corrected run may belong under other keys now, so its owner's features start again.
    corrected = list(connection.scalars(sa.select(runs.c.user).where(*unseen, runs.c.corrected).distinct()))
    new_runs = read_runs(connection, *unseen, runs.c.user.not_in(corrected), order=[runs.c.user])
    _fold(connection, cluster, state.revision, new_runs, progress)
    rebuild_features(connection, cluster, corrected)
    write_state(connection, cluster, features_revision=read_state(connection, cluster).revision)


def rebuild_features(connection: sa.Connection, cluster: str, users: list[str]) -> None:
    if not users:
        return
    state = next_revision(connection, cluster)
    connection.execute(sa.delete(features).where(features.c.cluster == cluster, features.c.user.in_(users)))
    their_runs = read_runs(connection, runs.c.cluster == cluster, runs.c.user.in_(users), order=[runs.c.user])
    _fold(connection, cluster, state.revision, their_runs, int)
    write_state(connection, cluster, features_generation=state.features_generation + 1)


def _fold(connection: sa.Connection, cluster: str, revision: int, source: Iterator[Run], progress: Progress) -> None:
    while True:
        entries: defaultdict[int, list[bytes]] = defaultdict(list)
        owners: dict[int, str] = {}
        count = 0
        for run in islice(source, RUNS_AT_ONCE):
            count += 1
            entry = entry_of(run)
            for key in keys_of(run.submission):
                entries[key].append(entry)
                owners[key] = run.user
        if not count:
            return
        stored = _stored_windows(connection, cluster, list(entries))
        rows = []
        for key, new in entries.items():
            window = merged(stored.get(key, b""), b"".join(new))
            if window != stored.get(key):
                rows.append((cluster, key, owners[key], last_end_time(window), window, summarise(window), revision))
        upsert(connection, features, _COLUMNS, rows, copy_of(_COLUMNS[2:]))
        progress(count)


def _stored_windows(connection: sa.Connection, cluster: str, keys: list[int]) -> dict[int, bytes]:
    query = sa.select(features.c.key, features.c.recent_runs).where(features.c.cluster == cluster)
    return dict(rows_among(connection, query, features.c.key, keys))


def read_summaries(
    connection: sa.Connection, cluster: str, after_revision: int, limit: int
) -> Iterator[tuple[int, bytes]]:
    """The summaries that changed since a revision; past `limit`, those of the most recent jobs."""
    query = (
        sa.select(features.c.key, features.c.summary)
        .where(features.c.cluster == cluster, features.c.revision > after_revision)
        .order_by(features.c.last_end_time.desc())
        .limit(limit)
    )
    with connection.execute(query, execution_options={"yield_per": _STREAMED_ROWS}) as rows:
        yield from rows
