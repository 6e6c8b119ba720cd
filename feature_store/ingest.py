"""Stores runs in batches. Each batch is one transaction, so an ingest that is killed can simply be run again."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from feature_store.clusters import local_cluster, names_with_history, next_revision, write_state
from feature_store.decision_log import link_runs
from feature_store.feature_table import Progress, refresh_features
from feature_store.overlap import written_behind
from feature_store.records import Run
from feature_store.run_table import write_runs
from feature_store.store import Store

BATCH_RUNS = 20_000


def store_runs(store: Store, source: Iterable[Run], cluster_name: str | None, now: float) -> int:
    """Returns how many runs were new. Those that name no cluster go to the local one."""
    remaining = iter(source)
    batches = iter(lambda: list(islice(remaining, BATCH_RUNS)), [])
    return sum(written_behind(batches, lambda batch: _store_batch(store, batch, cluster_name, now)))


def _store_batch(store: Store, batch: list[Run], cluster_name: str | None, now: float) -> int:
    by_cluster: defaultdict[str, list[Run]] = defaultdict(list)
    for run in batch:
        by_cluster[run.cluster].append(run)
    stored = 0
    with store.transaction() as connection:
        for name, runs in sorted(by_cluster.items()):
            cluster = name if name and name != cluster_name else local_cluster(connection, cluster_name)
            revision = next_revision(connection, cluster).revision
            stored += write_runs(connection, link_runs(connection, cluster, runs), cluster, revision)
            write_state(connection, cluster, ingested_at=now)
    return stored


def refresh_all_features(store: Store, progress: Progress = int) -> None:
    with store.transaction() as connection:
        for cluster in names_with_history(connection):
            refresh_features(connection, cluster, progress)
