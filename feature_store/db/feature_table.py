"""Keeps the stored features in step with the stored runs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import sqlalchemy as sa

from feature_store.db.background_writes import write_in_background
from feature_store.db.clusters import next_revision, read_state, write_state
from feature_store.db.run_table import read_runs
from feature_store.db.schema import features, runs
from feature_store.db.store import copy_of, insert_new, rows_among, upsert
from feature_store.features.families import NO_KEY
from feature_store.features.summaries import NO_SUMMARY
from feature_store.features.updates import add_summaries, keyed_entries, updated
from feature_store.features.windows import last_end_time
from feature_store.records import Run

# Bounds the memory that a refresh takes.
RUNS_AT_ONCE = 25_000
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
    # With the cluster's row locked, all of those runs are committed, so a second connection can read ahead.
    with connection.engine.connect() as reader:
        new_runs = read_runs(reader, *unseen, runs.c.user.not_in(corrected), order=[runs.c.user])
        for count in write_in_background(_batches(new_runs), partial(_fold, connection, cluster, state.revision)):
            progress(count)
    programs = connection.scalars(sa.select(runs.c.program).where(*unseen, runs.c.corrected).distinct())
    rebuild_features(connection, cluster, corrected, list(programs))
    write_state(connection, cluster, features_revision=read_state(connection, cluster).revision)


def rebuild_features(connection: sa.Connection, cluster: str, users: list[str], programs: list[int]) -> None:
    """The groups of these users, and those that all users of these programs share."""
    if not users:
        return
    state = next_revision(connection, cluster)
    # Written into the statement, since there can be more of them than a statement may have parameters.
    shared = sa.bindparam("programs", list(set(programs) - {NO_KEY}), sa.BigInteger(), literal_execute=True)
    stale = features.c.user.in_(users) | features.c.key.in_(shared)
    connection.execute(sa.delete(features).where(features.c.cluster == cluster, stale))
    theirs = runs.c.user.in_(users) | runs.c.program.in_(shared)
    their_runs = read_runs(connection, runs.c.cluster == cluster, theirs, order=[runs.c.user])
    for batch in _batches(their_runs):
        _fold(connection, cluster, state.revision, batch)
    write_state(connection, cluster, features_generation=state.features_generation + 1)


class _Batch(NamedTuple):
    runs: int
    # By key: its owner, who is "" for a program, and the entries of its runs.
    entries: dict[int, tuple[str, list[bytes]]]


def _batches(source: Iterator[Run]) -> Iterator[_Batch]:
    while some := list(islice(source, RUNS_AT_ONCE)):
        entries: dict[int, tuple[str, list[bytes]]] = {}
        for run in some:
            for key, entry in keyed_entries(run):
                owner = "" if key == run.program else run.user
                (entries.get(key) or entries.setdefault(key, (owner, [])))[1].append(entry)
        yield _Batch(len(some), entries)


def _fold(connection: sa.Connection, cluster: str, revision: int, batch: _Batch) -> int:
    stored = sources_of(connection, cluster, list(batch.entries))
    new: list[tuple[object, ...]] = []
    changed: list[tuple[object, ...]] = []
    windows = [updated(stored.get(key, b""), tuple(entries)) for key, (_, entries) in batch.entries.items()]
    add_summaries(windows)
    for (key, (user, _)), window in zip(batch.entries.items(), windows, strict=True):
        if window.content != stored.get(key):
            row = (cluster, key, user, last_end_time(window.content), window.content, window.summary, revision)
            (changed if key in stored else new).append(row)
    insert_new(connection, features, _COLUMNS, sorted(new))
    upsert(connection, features, _COLUMNS, sorted(changed), copy_of(_COLUMNS[2:]))
    return batch.runs


def put_summary(
    connection: sa.Connection, cluster: str, key: int, user: str, end_time: int, source: bytes, summary: bytes
) -> None:
    """Store a summary that is not made from a window. `source` tells its maker whether it is out of date."""
    state = next_revision(connection, cluster)
    row = (cluster, key, user, end_time, source, summary, state.revision)
    upsert(connection, features, _COLUMNS, [row], copy_of(_COLUMNS[2:]))
    # Servers follow this revision. If runs are waiting to be folded in, that refresh will pass it.
    if state.features_revision == state.revision - 1:
        write_state(connection, cluster, features_revision=state.revision)


def sources_of(connection: sa.Connection, cluster: str, keys: list[int]) -> dict[int, bytes]:
    """What each stored summary was made from, which for a group is its window."""
    query = sa.select(features.c.key, features.c.recent_runs).where(features.c.cluster == cluster)
    return dict(rows_among(connection, query, features.c.key, keys))


def summaries_of(connection: sa.Connection, cluster: str, keys: Sequence[int]) -> bytes:
    """Joined, in the order of the keys."""
    query = sa.select(features.c.key, features.c.summary).where(features.c.cluster == cluster, features.c.key.in_(keys))
    found = dict(connection.execute(query).all())
    return b"".join(found.get(key, NO_SUMMARY) for key in keys)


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
