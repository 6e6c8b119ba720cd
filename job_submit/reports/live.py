"""The live site's jobs, each with the limits that its decision gave it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import inf
from typing import Any

import msgspec
import pandas as pd
import sqlalchemy as sa

from feature_store.db.clusters import read_limits
from feature_store.db.decided_runs import (
    DECIDED_RUNS,
    KILLED_BY_CAP,
    LENT,
    MEMORY_MIB,
    MEMORY_SHARE,
    RUN_PAUSED_S,
    TIME_LIMIT_S,
)
from feature_store.db.decision_queries import CHANGES_JOB, policy_history
from feature_store.db.schema import decisions, runs
from feature_store.records import FAILURE_STATES
from feature_store.resource import MEMORY
from feature_store.slurm.limits import SiteLimits
from feature_store.units import DAY, parse_seconds
from job_submit.policy.decide import MOST_CONTROL_TASKS
from job_submit.policy.reasons import Reason
from job_submit.replay.job_table import RUN_COLUMNS, frame_of, table_of, with_outcomes
from job_submit.replay.pauses import paused_seconds
from job_submit.reports.next_steps import UNDECIDED
from job_submit.reports.trial import TrialSpan
from job_submit.server.evidence import unpack_evidence

DEFAULT_SPAN_S = 90 * DAY
# Unpacking a forecast is slow, so predicted risk is read for only so many of the latest caps.
FORECASTS_READ = 50_000

_SUBMIT_TIME_AT = list(RUN_COLUMNS).index("submit_time")
_ENFORCED = decisions.c.mode == "enforce"
_SETS_FREQUENCY = decisions.c.energy_mode == "enforce"
_FREQUENCY_CONTROL = _SETS_FREQUENCY & (decisions.c.energy_reason == Reason.CONTROL.value)
# Beyond the columns that a replay has too.
_FLAGS = {
    "planned": decisions.c.planned_time_s.is_not(None),
    "enforced": _ENFORCED,
    "in_shadow": decisions.c.mode == "shadow",
    "changed": _ENFORCED & CHANGES_JOB,
    "in_control_group": (_ENFORCED & (decisions.c.reason == Reason.CONTROL.value)) | _FREQUENCY_CONTROL,
    "in_large_array": decisions.c.tasks > MOST_CONTROL_TASKS,
    "frequency_lowered": _SETS_FREQUENCY & decisions.c.frequency_mhz.is_not(None),
    "frequency_control": _FREQUENCY_CONTROL,
}


def default_start(connection: sa.Connection, cluster: str, end: float | None) -> float:
    last = end or connection.scalar(sa.select(sa.func.max(runs.c.end_time)).where(runs.c.cluster == cluster))
    return (last or 0) - DEFAULT_SPAN_S


def read_jobs(
    connection: sa.Connection, conditions: Sequence[sa.ColumnElement[bool]], node_mib: float | None = None
) -> pd.DataFrame:
    """A row for each job. Loans in shadow mode are packed on nodes of `node_mib`, to see which would be paused."""
    selected = sa.select().select_from(DECIDED_RUNS).where(*conditions)
    latest_caps = selected.add_columns(runs.c.end_time).where(MEMORY_SHARE < 1).order_by(runs.c.end_time.desc())
    since = connection.scalar(latest_caps.offset(FORECASTS_READ).limit(1)) or 0
    query = selected.add_columns(
        *runs.c["job_id", "token"],
        sa.case(((MEMORY_SHARE < 1) & (runs.c.end_time >= since), decisions.c.evidence)),
        MEMORY_SHARE,
        *runs.c[tuple(RUN_COLUMNS)],
        *(
            MEMORY_MIB,
            TIME_LIMIT_S,
            LENT,
            sa.case((LENT & _ENFORCED & (RUN_PAUSED_S > 0), RUN_PAUSED_S), else_=0),
            KILLED_BY_CAP.label("killed"),
            sa.func.coalesce(decisions.c.reason, UNDECIDED),
        ),
        *_FLAGS.values(),
        *(runs.c.energy_j, decisions.c.expected_saving, decisions.c.time),
    ).order_by(*runs.primary_key)
    with connection.execute(query, execution_options={"yield_per": 5000}) as rows:
        figures = dict.fromkeys(("energy_j", "expected_saving", "decided_at", "kill_chance"), "float64")
        figures |= {"last_start_time": "int64", "last_end_time": "int64", "rerun_failed": "bool"}
        jobs = table_of(_jobs(rows), dict.fromkeys(_FLAGS, "bool") | figures)
    if (would_borrow := jobs.lent & jobs.in_shadow).any():
        jobs["paused_s"] = jobs.paused_s.mask(would_borrow, paused_seconds(jobs, node_mib))
    jobs = with_outcomes(jobs, untried=jobs.in_shadow)
    # A job that was sized while it waited has the decision of its submission, which may have changed nothing.
    jobs["sized_late"] = jobs.memory_capped & ~(jobs.changed | jobs.in_shadow) & jobs.decided_at.notna()
    jobs["changed"] |= jobs.sized_late
    # A time cap ends a job only if no guardian extended it.
    out_of_time = jobs.time_capped & ~jobs.planned & jobs.timed_out & (jobs.last_start_time > jobs.start_time)
    jobs["rerun"] = jobs.killed | out_of_time
    jobs["failed_twice"] |= jobs.pop("rerun_failed") & jobs.memory_capped & ~(jobs.lent | jobs.rerun)
    return jobs


def read_placed_runs(connection: sa.Connection, conditions: Sequence[sa.ColumnElement[bool]]) -> pd.DataFrame:
    """A row for each run, with where it was and what Slurm really booked for it."""
    names = "partition node_list nodes cpus submit_time start_time end_time requested_memory_mib time_limit_s".split()
    query = sa.select(
        *runs.c[tuple(names)],
        sa.func.coalesce(runs.c.applied_memory_mib, runs.c.requested_memory_mib),
        runs.c.backfilled & _ENFORCED & (runs.c.time_limit_s > TIME_LIMIT_S),
    )
    types = {name: RUN_COLUMNS[name] for name in names} | {"booked_mib": "float64", "backfilled_on_plan": "bool"}
    query = query.select_from(DECIDED_RUNS).where(*conditions)
    with connection.execute(query, execution_options={"yield_per": 5000}) as rows:
        return frame_of(rows, types)


def latest_trial(connection: sa.Connection, cluster: str, until: float) -> TrialSpan | None:
    """By the record of policies, since the configuration may have changed."""
    span = None
    for policy in policy_history(connection, cluster):
        if policy.loaded_at > until:
            break
        trial = json.loads(policy.settings).get("trial")
        period_s = trial and parse_seconds(trial["period"])
        if span and span.end == inf and period_s != span.period_s:
            span = span._replace(end=policy.loaded_at)
        if period_s and not (span and span.end == inf):
            span = TrialSpan(period_s, policy.loaded_at, inf)
    return span


def stored_limits(connection: sa.Connection, cluster: str) -> SiteLimits | None:
    stored = read_limits(connection, cluster)
    return msgspec.json.decode(stored, type=SiteLimits) if stored else None


def _jobs(rows: Iterable[sa.Row[*tuple[Any, ...]]]) -> Iterator[tuple[Any, ...]]:
    # The cost of a rerun is charged to the run that was killed. Without a token, runs are not known to be one job's.
    for _, same_job in groupby(rows, lambda row: row[:2] if row[1] else object()):
        own = list(same_job)
        # An earlier run may have been preempted, and the job has waited since the first was submitted.
        charged = next((row for row in own[1:] if row.killed), own[0])
        evidence, share, *figures = charged[2:]
        figures[_SUBMIT_TIME_AT] = own[0].submit_time
        curve = unpack_evidence(evidence)[0][MEMORY] if evidence else None
        rerun_failed = len(own) > 1 and own[-1].state in FAILURE_STATES
        yield *figures, curve and curve.chance_above(share), own[-1].start_time, own[-1].end_time, rerun_failed
