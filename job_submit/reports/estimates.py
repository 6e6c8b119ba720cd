"""Estimates what each way to lower a request would free, from the forecasts that were stored with the decisions.

A forecast is priced as the engine prices it. The bounds on what is at stake are left out, since only a replay has them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from feature_store.db.decided_runs import DECIDED_RUNS, MEMORY_SHARE
from feature_store.db.schema import decisions, runs
from feature_store.records import Run
from job_submit.config.loading import Config
from job_submit.config.settings import JobSettings
from job_submit.policy import pricing
from job_submit.policy.budget import Terms, terms_for
from job_submit.policy.loan import booking_mib
from job_submit.policy.lower_time import time_share
from job_submit.policy.memory_cap import kill_cost
from job_submit.policy.outcomes import Outcomes, ending_of
from job_submit.policy.reasons import Reason
from job_submit.replay import ways
from job_submit.replay.nodes import assumed_node_mib
from job_submit.replay.pauses import with_pauses
from job_submit.replay.scores import Fitted, job_table
from job_submit.server.evidence import unpack_evidence
from trainer.model.curve import Curve

# Each takes about half a millisecond.
JOBS_READ = 5000
# With these reasons nothing about the job itself stood in the way, but a setting, a price or a part that was missing.
_COULD_BE_LOWERED = frozenset(
    {
        *(Reason.CAPPED, Reason.LENT, Reason.PLANNED, Reason.FITS, Reason.OVER_BUDGET, Reason.BURST),
        *(Reason.NOT_RERUNNABLE, Reason.SWITCHED_OFF, Reason.NO_GUARDIAN, Reason.NO_EPILOG, Reason.STALE_INGEST),
    }
)
# A loan needs none of a hard cap's guards.
_COULD_BE_LENT = _COULD_BE_LOWERED | {
    *(Reason.LITTLE_HISTORY, Reason.UNMEASURED, Reason.RETRY, Reason.BACKED_OFF, Reason.WAVE_OF_KILLS),
    *(Reason.TOO_MUCH_AT_STAKE, Reason.NO_REQUEUE, Reason.UNCLEAR_ENDING, Reason.SLURM_SETTINGS),
    *(Reason.UPDATES_REFUSED, Reason.SCRIPT_MEMORY),
}


class _Job(NamedTuple):
    run: Run
    settings: JobSettings
    memory_reason: str
    time_reason: str
    # What its decision gave it.
    memory_share: float
    time_limit_s: int | None
    memory: Curve | None
    time: Curve | None


def estimate_gains(
    connection: sa.Connection, conditions: Sequence[sa.ColumnElement[bool]], config: Config, node_mib: float | None
) -> ways.Gains:
    jobs = _latest_jobs(connection, conditions, config)
    assumed_mib = assumed_node_mib(max((job.run.requested_memory_mib or 0 for job in jobs), default=0))
    played = {
        way: with_pauses(_play(way, jobs, config, node_mib or assumed_mib), node_mib) for way in ways.NEEDS if jobs
    }
    return ways.Gains({way: ways.gain_of(way, job_table(fitted)) for way, fitted in played.items()}, len(jobs))


def _latest_jobs(connection: sa.Connection, conditions: Sequence[sa.ColumnElement[bool]], config: Config) -> list[_Job]:
    """In the order in which they ended. A job's last run shows what it really needed."""
    given_s = sa.func.coalesce(decisions.c.planned_time_s, decisions.c.time_limit_s)
    decided = (*decisions.c["evidence", "memory_reason", "time_reason"], MEMORY_SHARE, given_s)
    query = sa.select(*decided, *runs.c[Run.__struct_fields__]).select_from(DECIDED_RUNS)
    query = query.where(*conditions, decisions.c.evidence.is_not(None)).order_by(runs.c.end_time.desc(), runs.c.job_id)
    jobs: dict[tuple[str | None, str], _Job] = {}
    for evidence, memory_reason, time_reason, share, limit_s, *fields in connection.execute(query.limit(JOBS_READ)):
        run = replace(Run(*fields), applied_memory_mib=None, applied_time_limit_s=None)
        settings, (memory, time) = config.rule_set.resolve(run.request)[0], unpack_evidence(evidence)[0]
        job = _Job(run, settings, memory_reason, time_reason, share, limit_s, memory, time)
        jobs.setdefault((run.token, run.job_id), job)
    return list(jobs.values())[::-1]


def _play(way: str, jobs: Sequence[_Job], config: Config, node_mib: float) -> list[Fitted]:
    outcomes, first, results = Outcomes(), jobs[0].run, []
    # Prices are multiples of the mean job, so they need one to start from.
    outcomes.add(ending_of(first, "", first.requested_memory_mib, first.time_limit_s))
    for job in jobs:
        run, terms = job.run, terms_for(job.run.user, outcomes, config.settings, time_min_is_soft=True)
        fitted = Fitted(run, run.requested_memory_mib, run.time_limit_s)
        if way == ways.TIME and run.time_limit_s:
            fitted = replace(fitted, time_limit_s=_time_limit_s(job, run.time_limit_s, terms))
        elif way != ways.TIME and (asked_mib := run.requested_memory_mib):
            is_loan = way == ways.LOAN
            share = _booked_share(job, asked_mib, terms, node_mib) if is_loan else _capped_share(job, asked_mib, terms)
            fitted = replace(fitted, memory_mib=share * asked_mib, lent=is_loan and share < 1)
        outcomes.add(ending_of(run, run.token or "", fitted.memory_mib, fitted.time_limit_s, fitted.lent))
        results.append(fitted)
    return results


def _booked_share(job: _Job, asked_mib: float, terms: Terms, node_mib: float) -> float:
    if job.memory_reason == Reason.LENT:
        return job.memory_share
    if job.memory_reason not in _COULD_BE_LENT or not (job.memory and terms.borrowing) or job.run.nodes > 1:
        return 1
    least_mib = _lowest_share(job, asked_mib) * asked_mib
    share = booking_mib(job.memory, asked_mib, least_mib, node_mib, terms.borrowing) / asked_mib
    return share if share <= pricing.LARGEST_CAP else 1


def _capped_share(job: _Job, asked_mib: float, terms: Terms) -> float:
    if job.memory_reason == Reason.CAPPED:
        return job.memory_share
    if job.memory_reason not in _COULD_BE_LOWERED or not job.memory or terms.kill is None:
        return 1
    cost = kill_cost(job.run.request, asked_mib, job.time, terms)
    return pricing.best_memory_cap(job.memory, _lowest_share(job, asked_mib), cost)


def _lowest_share(job: _Job, asked_mib: float) -> float:
    return max(job.settings.memory.floor / asked_mib, 1 - job.settings.memory.max_cut)


def _time_limit_s(job: _Job, asked_s: int, terms: Terms) -> int | None:
    if job.time_reason in (Reason.CAPPED, Reason.PLANNED):
        return job.time_limit_s
    if job.time_reason not in _COULD_BE_LOWERED or not job.time or terms.extension is None:
        return asked_s
    time = job.settings.time
    least_s = time.least_s(asked_s, planned=time.soft)
    return round(asked_s * time_share(job.time, asked_s, least_s, job.run.cpus, terms, planned=time.soft))
