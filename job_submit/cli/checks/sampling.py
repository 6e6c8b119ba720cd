"""Says what Slurm's sampling interval costs."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import sqlalchemy as sa

from feature_store.db.schema import runs
from feature_store.errors import SlurmfitError
from feature_store.readers.accounting import DEFAULT_SAMPLE_INTERVAL_S
from feature_store.slurm.commands import sample_interval_s
from job_submit.cli.checks.findings import OK, WARNING, Finding
from job_submit.cli.invocation import Invocation
from job_submit.reports.sampling import sampling_cost

RECENT_RUNS = 10_000


def check_sampling(invocation: Invocation, slurm_settings: dict[str, str]) -> Iterator[Finding]:
    interval_s = invocation.config.settings.ingest.sample_interval or sample_interval_s(slurm_settings)
    # A store that is down has a finding of its own.
    with suppress(SlurmfitError):
        query = sa.select(runs.c.elapsed_s, runs.c.peak_trusted, runs.c.requested_memory_mib * runs.c.nodes)
        latest = query.where(runs.c.cluster == invocation.cluster).order_by(runs.c.end_time.desc()).limit(RECENT_RUNS)
        with invocation.store.transaction() as connection:
            elapsed_s, trusted, job_mib = np.array([*map(tuple, connection.execute(latest))], float).reshape(-1, 3).T
        cost = sampling_cost(elapsed_s, trusted, job_mib, int(interval_s or DEFAULT_SAMPLE_INTERVAL_S))
        if cost.fix:
            yield Finding("sampling", WARNING, f"lately, {cost.finding}", cost.fix)
        elif cost.brief_runs:
            yield Finding("sampling", OK, f"lately, {cost.finding}")
        else:
            yield Finding("sampling", OK, "no recent run was too brief to be measured")
