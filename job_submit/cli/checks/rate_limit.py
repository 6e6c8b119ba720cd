"""Checks that slurmctld's rate limit leaves the guardian enough calls for a crowd of jobs."""

from math import ceil

from feature_store.slurm.limits import SiteLimits
from job_submit.cli.checks.findings import OK, WARNING, Finding, finding
from job_submit.config.loading import Config
from job_submit.guardian.rate_limit import extendable_jobs, routine_calls_per_s

# Fewer time caps at once than this would hold back much of the gain.
CROWD = 1000


def check_rate_limit(config: Config, limits: SiteLimits, user: str) -> Finding:
    if not (rate := limits.rate_limit):
        return Finding("rate limit", OK, "off")
    if (capacity := extendable_jobs(config.settings, limits, user)) is None:
        return Finding("rate limit", OK, f"does not apply to {user}")
    refill = ceil((routine_calls_per_s(config.settings) + 1) * max(1, rate.refill_period))
    changes = [f"rl_refill_rate={refill}"] * (not capacity) + [f"rl_bucket_size={max(rate.bucket_size, CROWD)}"]
    return finding(
        "rate limit",
        capacity >= CROWD,
        f"lets {user} extend {capacity:,} jobs at once",
        f"lets {user} extend only {capacity:,} jobs at once, so no more than that get a time cap",
        f"For {CROWD:,} jobs, set {','.join(changes)} in SlurmctldParameters, "
        f"or run the guardian as {limits.slurm_user}.",
        WARNING,
    )
