"""Fetches what is new from sacct, in small windows and one query at a time, to be gentle on slurmdbd."""

from collections.abc import Iterator
from datetime import UTC, datetime

from feature_store.db.clusters import local_cluster, read_state, write_state
from feature_store.db.ingest import refresh_all_features, store_runs
from feature_store.db.store import Store
from feature_store.readers.accounting import to_runs
from feature_store.readers.columns import WANTED
from feature_store.readers.counts import ReadCounts
from feature_store.readers.layout import Layout
from feature_store.readers.rows import read_exact_rows
from feature_store.readers.sacct_text import read_jobs
from feature_store.records import Run
from feature_store.slurm import commands as slurm
from feature_store.units import DAY, HOUR, MINUTE

FIRST_PULL_S = 30 * DAY
# Records reach slurmdbd late. Every pull reads the last hour again, and one a day goes back further.
LOOKBACK_S = HOUR
SWEEP_S = 2 * DAY
SHORTEST_WINDOW_S, LONGEST_WINDOW_S = 10 * MINUTE, DAY
ROWS_WANTED = 20_000
QUERY_TIMEOUT_S = 10 * MINUTE
# Given states, sacct selects by end time, so a long job is fetched once, when it ends.
_STATES = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,RS,TO"


def pull(
    store: Store, cluster: str, sample_interval_s: int, now: int, counts: ReadCounts, since: int | None = None
) -> int:
    """Returns how many runs were new."""
    columns = _columns()
    with store.transaction() as connection:
        state = read_state(connection, local_cluster(connection, cluster))
    sweeping = now - (state.swept_at or 0) > DAY
    if since is not None:
        start = since
    elif state.pulled_through is None:
        start = now - FIRST_PULL_S
    else:
        start = min(state.pulled_through, now) - (SWEEP_S if sweeping else LOOKBACK_S)
    # Starting after the last pull's end leaves a gap, which the next plain pull must still fill.
    continuous = start <= (state.pulled_through or start)
    window_s, stored = HOUR, 0
    while start < now:
        end, rows_before = min(start + window_s, now), counts.rows
        first, last = (f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%S}" for time in (start, end))
        window = ["-S", first, "-E", last, f"--state={_STATES}"]
        stored += store_runs(store, _read(window, cluster, columns, counts, sample_interval_s), cluster, now, counts)
        if continuous:
            with store.transaction() as connection:
                write_state(connection, cluster, pulled_through=max(end, state.pulled_through or 0))
        growth = min(2, ROWS_WANTED / max(1, counts.rows - rows_before))
        start, window_s = end, int(min(max(window_s * growth, SHORTEST_WINDOW_S), LONGEST_WINDOW_S))
    with store.transaction() as connection:
        write_state(connection, cluster, ingested_at=now, swept_at=now if sweeping else state.swept_at)
    return stored


def pull_jobs(store: Store, cluster: str, sample_interval_s: int, job_ids: list[str]) -> set[str]:
    """Stores these jobs' runs and updates the features. Returns the ids of those that accounting has finished with."""
    ended = list(_read([f"--jobs={','.join(job_ids)}"], cluster, _columns(), ReadCounts(), sample_interval_s))
    with store.transaction() as connection:
        # A few jobs are no sign that ingest is running.
        ingested_at = read_state(connection, local_cluster(connection, cluster)).ingested_at
    if store_runs(store, ended, cluster, ingested_at or 0):
        refresh_all_features(store)
    return {run.job_id for run in ended}


def _columns() -> list[str]:
    offered = slurm.run("sacct", "--helpformat").lower().split()
    wanted = (*WANTED, "JobIDRaw", "ConsumedEnergyRaw", "ReqCPUFreqMax", "SubmitLine")
    return [column for column in wanted if column.lower() in offered]


def _read(
    selection: list[str], cluster: str, columns: list[str], counts: ReadCounts, sample_interval_s: int
) -> Iterator[Run]:
    delimiter = slurm.unguessable_delimiter()
    options = ["-a", "-D", "-n", "-P", "--noconvert", f"--delimiter={delimiter}", f"--clusters={cluster}"]
    options += [*selection, "-o", ",".join(columns)]
    with slurm.output_of("sacct", *options, timeout_s=QUERY_TIMEOUT_S) as output:
        layout = Layout(columns, delimiter)
        jobs = read_jobs(layout, read_exact_rows(layout, output), counts, sound=True)
        for run in to_runs(jobs, counts, sample_interval_s):
            counts.count(run)
            yield run
