"""Turns the admin's budgets, and what has been spent of them, into prices and bounds. docs/decisions.md explains it."""

from msgspec import Struct

from job_submit.config.settings import JobSettings, Memory, Time
from job_submit.policy.outcomes import Outcomes, Spending

# At the default budgets a kill costs this many jobs' worth of memory, once for the job and once for its core-hours.
# A price never falls below LEAST_PRICE, because a kill also leaves its family uncapped for a while.
KILL_PRICE, LEAST_PRICE = 8, 2
# In MiB booked, for each MiB that a job borrows. Jobs do not peak together, so with no pauses the median is enough.
BORROWING_PRICE = 2
# In accuracy, for a job that needs an extension. Lower prices only add extensions that gain nothing.
EXTENSION_PRICE = 0.1
# A price follows spending, as a share of the budget, to this power, and rises at most so many times.
STEERING, MOST_RISE = 3, 64
# Past the budget the power is higher, so that a small overspend is enough to find a price that holds.
OVERSPENT_STEERING = 16
# Spending starts as if so many jobs had spent just their budget, so that the first kills do not swing the prices.
STARTING_JOBS = 2000
# Extensions are common, so their rate is known sooner.
STARTING_JOBS_FOR_TIME = 200
# Of the budgets for extensions and pauses. Their prices settle a little above the share aimed at.
AIMED_AT = 0.9
# A user may spend this many times the budget's rate, and this many kills more, before their own price rises.
USER_SHARE = 2
# A new site may have as much at stake as one that has finished so many jobs.
LEAST_JOBS = 7500


class Terms(Struct, frozen=True, gc=False, kw_only=True):
    """What risk costs one user's job, and how much of it the job may take."""

    # In MiB-seconds of memory saved: for a kill, and for each core-second that it loses. None if there is no budget.
    kill: float | None
    core_second: float
    # In MiB booked, for each MiB that a job uses beyond its booking. None if there is no budget.
    borrowing: float | None
    # In accuracy, which is min(run, limit) / max(run, limit), for a job that needs an extension.
    extension: float | None
    mean_run_s: float
    # The most that one family, or one user's unproven caps, may have at stake.
    jobs_at_stake: float
    core_seconds_at_stake: float
    overspent: bool


def terms_for(user: str, outcomes: Outcomes, settings: JobSettings, time_min_is_soft: bool = False) -> Terms:
    spent, memory, own = outcomes.spent, settings.memory, outcomes.spent_by_user.get(user, Spending())
    jobs, core_seconds = max(1, spent.measured_jobs), max(1, spent.core_seconds)
    kills_allowed, loss_allowed = memory.max_killed * jobs, memory.max_core_hours_lost * core_seconds
    killed, lost = float(spent.killed), float(spent.core_seconds_lost)
    # Past half of a budget and their own share, a user's harm raises only their own price.
    for theirs in map(outcomes.spent_by_user.__getitem__, outcomes.most_harmed):
        killed -= max(0, theirs.killed - max(kills_allowed / 2, _kills_allowed(theirs, memory)))
        their_share = USER_SHARE * memory.max_core_hours_lost * theirs.core_seconds
        lost -= max(0, theirs.core_seconds_lost - max(loss_allowed / 2, their_share))
    overrun = max(1, own.killed / _kills_allowed(own, memory))
    debt = max(0, own.killed - memory.max_killed * own.measured_jobs)

    kill, core_second, borrowing, extension = None, 0.0, None, None
    if memory.max_core_hours_lost:
        tightness = _DEFAULT_MEMORY.max_core_hours_lost / memory.max_core_hours_lost
        borrowing = BORROWING_PRICE * max(1, tightness * _rise(lost / (AIMED_AT * loss_allowed), jobs))
    if memory.max_killed and memory.max_core_hours_lost:
        of_kill = KILL_PRICE * _DEFAULT_MEMORY.max_killed / memory.max_killed * _rise(killed / kills_allowed, jobs)
        of_loss = KILL_PRICE * _DEFAULT_MEMORY.max_core_hours_lost / memory.max_core_hours_lost
        kill = max(LEAST_PRICE, of_kill) * min(MOST_RISE, overrun**OVERSPENT_STEERING) * spent.mib_seconds / jobs
        core_second = max(LEAST_PRICE, of_loss * _rise(lost / loss_allowed, jobs)) * spent.mib_seconds / core_seconds
    if budget := settings.time.budget(time_min_is_soft):
        rise = _rise(spent.extended_share / (AIMED_AT * budget), spent.jobs, STARTING_JOBS_FOR_TIME)
        tightness = _DEFAULT_TIME.budget(time_min_is_soft=False) / budget
        # A tight budget is spent in the far tail, where hedging with a few runs halves the model's chances.
        extension = EXTENSION_PRICE * max(1, tightness * rise * min(2, max(1, tightness)))
    return Terms(
        kill=kill,
        core_second=core_second,
        borrowing=borrowing,
        extension=extension,
        mean_run_s=max(1, spent.run_seconds / max(1, spent.jobs)),
        jobs_at_stake=max(0, memory.max_killed * max(LEAST_JOBS, jobs) - debt),
        core_seconds_at_stake=loss_allowed,
        overspent=overrun > 1 or (killed > 1 and (killed > kills_allowed or lost > loss_allowed)),
    )


def _kills_allowed(of_user: Spending, memory: Memory) -> float:
    return USER_SHARE * (1 + memory.max_killed * of_user.measured_jobs)


def _rise(share_spent: float, jobs: int, starting_jobs: int = STARTING_JOBS) -> float:
    share = (share_spent * jobs + starting_jobs) / (jobs + starting_jobs)
    return min(MOST_RISE, share ** (STEERING if share <= 1 else OVERSPENT_STEERING))


_DEFAULT_MEMORY, _DEFAULT_TIME = Memory(), Time()
