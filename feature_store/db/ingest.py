"""Stores runs in batches. Each batch is one transaction, so an ingest that is killed can simply be run again."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from msgspec.structs import asdict

from feature_store.db.background_writes import write_in_background
from feature_store.db.clusters import local_cluster, names_with_history, next_revision, write_state
from feature_store.db.decision_log import link_runs
from feature_store.db.failed_runs import correct_failed_runs
from feature_store.db.feature_table import Progress, refresh_features
from feature_store.db.forgotten import lock_forgotten
from feature_store.db.node_reports import remove_reports_of
from feature_store.db.refusal import write_acceptable
from feature_store.db.report_links import link_reports
from feature_store.db.run_table import write_runs
from feature_store.db.store import Store
from feature_store.journal.set_aside import set_aside
from feature_store.readers.counts import ReadCounts
from feature_store.records import Run

BATCH_RUNS = 20_000
_log = logging.getLogger(__name__)


class _Written(NamedTuple):
    stored: int
    forgotten: int


def store_runs(
    store: Store, source: Iterable[Run], cluster_name: str | None, now: float, counts: ReadCounts | None = None
) -> int:
    """Returns how many runs were new. Those that name no cluster go to the local one."""
    remaining = iter(source)
    batches = iter(lambda: list(islice(remaining, BATCH_RUNS)), [])
    written = list(write_in_background(batches, lambda batch: _store_batch(store, batch, cluster_name, now)))
    if counts:
        counts.forgotten += sum(part.forgotten for part in chain(*written))
    return sum(part.stored for part in chain(*written))


def _store_batch(store: Store, batch: list[Run], cluster_name: str | None, now: float) -> list[_Written]:
    written: list[_Written] = []
    refused = write_acceptable(batch, lambda runs: written.append(_write(store, runs, cluster_name, now)))
    if not refused:
        return written
    with store.transaction() as connection:
        forgotten = lock_forgotten(connection)
    causes = {
        _as_json(batch[index]): cause
        for index, cause in refused.items()
        if not forgotten.covers(batch[index].user, batch[index].submit_time, batch[index].token)
    }
    if store.set_aside:
        try:
            set_aside(store.set_aside, causes)
        except OSError as error:
            # Accounting still has them, so this need not stop the runs that follow.
            _log.warning("left out %d of the runs, and cannot write %s: %s", len(causes), store.set_aside, error)
    elif causes:
        _log.warning("left out %d of the runs, which the store refused", len(causes))
    return written


def _as_json(run: Run) -> bytes:
    """Unlike msgspec, this keeps NaN and text that is not Unicode."""
    return json.dumps(asdict(run), ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def _write(store: Store, batch: Sequence[Run], cluster_name: str | None, now: float) -> _Written:
    by_cluster: defaultdict[str, list[Run]] = defaultdict(list)
    for run in batch:
        by_cluster[run.cluster].append(run)
    stored = left_out = 0
    with store.transaction() as connection:
        forgotten = lock_forgotten(connection)
        for name, runs in sorted(by_cluster.items()):
            cluster = name if name and name != cluster_name else local_cluster(connection, cluster_name)
            revision = next_revision(connection, cluster).revision
            kept: list[Run] = []
            unwanted: list[Run] = []
            for run in runs:
                (unwanted if forgotten.covers(run.user, run.submit_time, run.token) else kept).append(run)
            remove_reports_of(connection, cluster, unwanted)
            left_out += len(unwanted)
            linked = link_runs(connection, cluster, kept)
            stored += write_runs(connection, linked, cluster, revision)
            correct_failed_runs(connection, cluster, (run.token for run in linked))
            write_state(connection, cluster, ingested_at=now)
    return _Written(stored=stored, forgotten=left_out)


def refresh_all_features(store: Store, progress: Progress = int) -> None:
    # Committed first, because the refresh reads runs on a second connection.
    with store.transaction() as connection:
        for cluster in names_with_history(connection):
            link_reports(connection, cluster)
    with store.transaction() as connection:
        for cluster in names_with_history(connection):
            refresh_features(connection, cluster, progress)
