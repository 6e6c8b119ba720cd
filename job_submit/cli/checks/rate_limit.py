"""Checks that slurmctld's rate limit leaves the guardian enough calls for a crowd of jobs."""

import os
import pwd
import re
from math import ceil, floor

from feature_store.slurm import commands as slurm
from feature_store.units import MINUTE
from job_submit.cli.checks.findings import OK, WARNING, Finding, finding
from job_submit.config.loading import Config
from job_submit.guardian.remedies import extension_lead_s
from job_submit.state.status import LIMITS_REFRESH_S

# Jobs that may reach their caps together. Each costs a call, unless they are tasks of one array.
CROWD = 1000
# Calls that reading the queue and the reservations takes, and a read_site_limits of the site's limits.
CALLS_IN_CYCLE, CALLS_IN_SURVEY = 3, 6
_SLURM_DEFAULTS = {"bucket_size": 30, "refill_rate": 2, "refill_period": 1}


def check_rate_limit(config: Config, settings: dict[str, str]) -> Finding:
    parameters, slurm_user = settings.get("SlurmctldParameters", "").lower(), slurm.slurm_user(settings)
    if "rl_enable" not in parameters:
        return Finding("rate limit", OK, "off")
    heartbeat = config.state.heartbeat
    user = pwd.getpwuid(heartbeat.stat().st_uid if heartbeat.exists() else os.geteuid()).pw_name
    if user in ("root", slurm_user):
        return Finding("rate limit", OK, f"does not apply to {user}")
    given = _SLURM_DEFAULTS | {name: int(value) for name, value in re.findall(r"rl_(\w+)=(\d+)", parameters)}
    bucket, period_s = given["bucket_size"], max(1, given["refill_period"])
    interval_s = config.settings.guardian.interval
    # A job can come due just after the guardian has looked.
    window_s = extension_lead_s(max(MINUTE, config.settings.time.floor), interval_s) - interval_s
    routine = CALLS_IN_CYCLE / interval_s + CALLS_IN_SURVEY / LIMITS_REFRESH_S
    spare = min(given["refill_rate"], bucket) / period_s - routine
    # A bucket that routine calls keep draining holds nothing when it is needed.
    capacity = floor(bucket + spare * window_s) if spare > 0 else 0
    changes = [] if spare > 0 else [f"rl_refill_rate={ceil((routine + 1) * period_s)}"]
    changes.append(f"rl_bucket_size={max(bucket, CROWD)}")
    return finding(
        "rate limit",
        capacity >= CROWD,
        f"lets {user} extend {capacity:,} jobs at once",
        f"lets {user} extend only {capacity:,} jobs in the {window_s:.0f} s before their caps; others may be rerun",
        f"For {CROWD:,} jobs, set {','.join(changes)} in SlurmctldParameters, or run the guardian as {slurm_user}.",
        WARNING,
    )
