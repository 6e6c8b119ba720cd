"""Checks the store, its history and its model."""

from collections.abc import Iterator

import sqlalchemy as sa

from feature_store.db import schema
from feature_store.db.clusters import ClusterState, local_cluster, read_state
from feature_store.db.run_table import latest_runs
from feature_store.db.store import REVISION
from feature_store.journal.set_aside import count_set_aside
from feature_store.units import DAY, HOUR, format_seconds
from job_submit.cli.checks.findings import OK, PROBLEM, WARNING, Finding, finding
from job_submit.cli.invocation import Invocation
from trainer.training.registry import checked_at, load_tested_model

OLD_DATA_S, OLD_MODEL_S = 7 * DAY, 30 * DAY


def check_store(invocation: Invocation, slurm_name: str | None, now: float) -> Iterator[Finding]:
    settings = invocation.config.settings
    with invocation.store.transaction() as connection:
        yield Finding("store", OK, f"{invocation.store.address}, migrated to schema {REVISION}")
        cluster = local_cluster(connection, settings.cluster or slurm_name or invocation.cluster_name)
        state, recent = (
            read_state(connection, cluster),
            latest_runs(connection, schema.runs.c.cluster == cluster, limit=500),
        )
        fix = "Run `slurmfit ingest`, and enable slurmfit-ingest.timer."
        if not recent:
            yield Finding("data", PROBLEM, f"cluster {cluster} has no job runs", fix)
        else:
            lag_s, age_s = now - (state.ingested_at or 0), now - recent[0].end_time
            found = f"ingest ran {format_seconds(lag_s)} ago; the newest run ended {format_seconds(max(0, age_s))} ago"
            stale = lag_s > settings.ingest.stale_after
            is_fresh = not stale and lag_s < HOUR and age_s < OLD_DATA_S
            yield finding("data", is_fresh, found, found, fix, PROBLEM if stale else WARNING)
            found = f"{sum(run.peak_trusted for run in recent)} of the last {len(recent)} runs have a trusted peak"
            fix = "Ingest step rows too (no sacct -X), and see memory measurement."
            yield finding("peaks", any(run.peak_trusted for run in recent), found, found, fix, WARNING)
        yield _model(connection, state, now)
    path = invocation.config.state.set_aside
    if count := count_set_aside(path):
        fix = f"Other records are not held up. Read the causes with `cut -f2 {path}`, then delete that file."
        yield Finding("set aside", WARNING, f"the store refused {count:,} of the records", fix)


def _model(connection: sa.Connection, state: ClusterState, now: float) -> Finding:
    cluster, version = state.cluster, state.model
    fix = "Run `slurmfit train`, and enable slurmfit-train.timer."
    if version is None:
        return Finding("model", PROBLEM, f"cluster {cluster} has no model", fix)
    load_tested_model(connection, cluster, version)
    if state.model_held:
        fix = "Once the cause is mended, run `slurmfit train` by hand."
        return Finding("model", WARNING, f"version {version} is held by a rollback, so hourly training is off", fix)
    age_s = now - (checked_at(connection, cluster, version) or 0)
    found = f"version {version}, last trained or checked {format_seconds(age_s)} ago"
    return finding("model", age_s < OLD_MODEL_S, found, found, fix, WARNING)
