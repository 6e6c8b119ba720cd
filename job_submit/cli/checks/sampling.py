"""Says what Slurm's sampling interval costs."""

from collections.abc import Iterator
from contextlib import suppress

from feature_store.errors import SlurmfitError
from feature_store.readers.accounting import DEFAULT_SAMPLE_INTERVAL_S
from feature_store.slurm.commands import sample_interval_s
from job_submit.cli.checks.findings import OK, WARNING, Finding
from job_submit.cli.invocation import Invocation
from job_submit.reports.sampling import recent_sampling_cost


def check_sampling(invocation: Invocation, slurm_settings: dict[str, str]) -> Iterator[Finding]:
    interval_s = invocation.config.settings.ingest.sample_interval or sample_interval_s(slurm_settings)
    # A store that is down has a finding of its own.
    with suppress(SlurmfitError):
        cluster = invocation.cluster
        with invocation.store.transaction() as connection:
            cost = recent_sampling_cost(connection, cluster, int(interval_s or DEFAULT_SAMPLE_INTERVAL_S))
        if cost.fix:
            yield Finding("sampling", WARNING, f"lately, {cost.finding}", cost.fix)
        elif cost.brief_runs:
            yield Finding("sampling", OK, f"lately, {cost.finding}")
        else:
            yield Finding("sampling", OK, "no recent run was too brief to be measured")
