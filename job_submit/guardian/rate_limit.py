"""How many time caps the guardian can keep extended under slurmctld's rate limit."""

from math import floor

from feature_store.slurm.limits import SiteLimits
from job_submit.config.settings import Settings
from job_submit.guardian.remedies import extension_lead_s
from job_submit.state.status import LIMITS_REFRESH_S

# Calls that reading the queue and the reservations takes, and reading the site's limits.
CALLS_IN_CYCLE, CALLS_IN_SURVEY = 3, 6


def routine_calls_per_s(settings: Settings) -> float:
    return CALLS_IN_CYCLE / settings.guardian.interval + CALLS_IN_SURVEY / LIMITS_REFRESH_S


def extendable_jobs(settings: Settings, limits: SiteLimits | None, user: str) -> int | None:
    """If they all reach their caps together, at a call each. None if the limit does not apply to this user."""
    if not (limits and limits.rate_limit) or user in ("root", limits.slurm_user):
        return None
    rate, interval_s = limits.rate_limit, settings.guardian.interval
    # A job can come due just after the guardian has looked.
    window_s = extension_lead_s(settings.time.floor_s(planned=False), interval_s) - interval_s
    spare = min(rate.refill_rate, rate.bucket_size) / max(1, rate.refill_period) - routine_calls_per_s(settings)
    # A bucket that routine calls keep draining holds nothing when it is needed.
    return floor(rate.bucket_size + spare * window_s) if spare > 0 else 0
