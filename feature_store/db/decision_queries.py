"""Reads the decision log."""

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from feature_store.db.decided_runs import KILLED_BY_CAP, RUN_PAUSED_S
from feature_store.db.schema import decisions, events, policies, runs
from feature_store.journal.records import RERUN_EVENTS, EventKind
from feature_store.records import submission_id
from feature_store.units import HOUR, format_time

CHANGES_JOB = sa.or_(
    decisions.c.memory_mib.is_distinct_from(decisions.c.requested_memory_mib),
    decisions.c.time_limit_s.is_distinct_from(decisions.c.requested_time_limit_s),
    decisions.c.planned_time_s.is_not(None),
    decisions.c.frequency_mhz.is_not(None) & (decisions.c.energy_mode == decisions.c.mode),
)
# The hook also runs for jobs that Slurm then rejects, so a change counts only once a job is seen with its token.
_APPLIED = sa.and_(decisions.c.mode == "enforce", decisions.c.job_id.is_not(None), CHANGES_JOB)
_submissions = decisions.alias("submissions")


def _outcome(submissions: sa.FromClause) -> sa.ColumnElement[Any]:
    """The stored one is that of the task that ended last, which does not make an array COMPLETED."""
    own, tasks = submissions.c, sa.select().where(runs.c.token == submissions.c.token).correlate(submissions)
    completed = tasks.add_columns(sa.func.count(runs.c.job_id.distinct())).where(runs.c.state == "COMPLETED")
    other = tasks.add_columns(sa.func.min(runs.c.state)).where(runs.c.state.not_in(["COMPLETED", "REQUEUED"]))
    stands = (own.tasks <= 1) | (own.outcome != "COMPLETED") | (completed.scalar_subquery() >= own.tasks)
    return sa.case((stands, own.outcome), else_=other.scalar_subquery())


# A decision that sized waiting tasks has the outcome of their submission, whose token their runs and events bear.
OUTCOME = sa.case(
    (decisions.c.follows.is_(None), _outcome(decisions)),
    else_=sa.select(_outcome(_submissions)).where(_submissions.c.token == decisions.c.follows).scalar_subquery(),
)
_RERUNS = sa.select(sa.func.count()).where(events.c.token == decisions.c.token, events.c.kind.in_(RERUN_EVENTS))
# Over all runs of a submission.
PAUSED_S = sa.cast(sa.func.coalesce(sa.func.sum(RUN_PAUSED_S), 0), sa.BigInteger)
# Accounting shows a kill even where neither the epilog nor the guardian saw it, or where only the rerun told.
HARMED = decisions.c.token.in_(
    sa.union(
        sa.select(events.c.token).where(events.c.kind.in_([EventKind.RESCUED, EventKind.KILLED])),
        sa.select(runs.c.token).where(runs.c.token.is_not(None), KILLED_BY_CAP),
    )
)
_LOG_COLUMNS = (
    *decisions.c["token", "job_id", "user", "name", "mode", "reason", "requested_memory_mib", "memory_mib"],
    *decisions.c["requested_time_limit_s", "time_limit_s"],
    _APPLIED.label("applied"),
    OUTCOME.label("outcome"),
    *decisions.c["model", "policy", "time", "cluster", "account", "partition", "tasks"],
    *decisions.c["lent", "planned_time_s", "follows", "energy_mode", "energy_reason", "frequency_mhz"],
    _RERUNS.scalar_subquery().label("reruns"),
    sa.select(PAUSED_S).where(runs.c.token == decisions.c.token).scalar_subquery().label("paused_s"),
)


def read_log(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> Iterator[dict[str, Any]]:
    query = sa.select(*_LOG_COLUMNS).where(*conditions).order_by(decisions.c.time)
    with connection.execute(query, execution_options={"yield_per": 5000}) as rows:
        for row in rows:
            yield row._asdict() | {"time": format_time(row.time), "applied": bool(row.applied)}


def find_decision(connection: sa.Connection, cluster: str, reference: str, user: str | None) -> sa.Row[Any] | None:
    """The decision at submission, by job id or token. Where job ids have wrapped around, the latest."""
    job_id = submission_id(reference.partition(".")[0])
    named = decisions.c.job_id.in_([job_id, f"{job_id}+0"]) | (decisions.c.token == reference)
    query = sa.select(decisions, _APPLIED.label("applied")).where(decisions.c.cluster == cluster, named)
    rows = connection.execute(query.where(decisions.c.user == user) if user else query).all()
    latest = max(rows, key=lambda row: row.time, default=None)
    return (find_decision(connection, cluster, latest.follows, user) if latest and latest.follows else None) or latest


def late_decisions(connection: sa.Connection, submission: sa.Row[Any]) -> Sequence[sa.Row[Any]]:
    """Those that sized its tasks while they waited, oldest first."""
    # The user and the time are for the index.
    later = (decisions.c.user == submission.user, decisions.c.time >= submission.time)
    query = sa.select(decisions).where(*later, decisions.c.follows == submission.token, _APPLIED)
    return connection.execute(query.order_by(decisions.c.time)).all()


def events_of(connection: sa.Connection, token: str) -> Sequence[sa.Row[Any]]:
    return connection.execute(sa.select(events).where(events.c.token == token).order_by(events.c.time)).all()


def policy_history(connection: sa.Connection, cluster: str) -> Sequence[sa.Row[Any]]:
    query = sa.select(policies).where(policies.c.cluster == cluster).order_by(policies.c.loaded_at)
    return connection.execute(query).all()


def tasks_by_reason(connection: sa.Connection, cluster: str, since: float) -> Sequence[sa.Row[Any]]:
    """By mode and memory's reason: the tasks, the GiB-hours that they ask of a node, and how many of each were changed.

    Waiting tasks count too, so a task's hours are its time limit.
    """
    own, recent = decisions.c, (decisions.c.cluster == cluster, decisions.c.time >= since)
    late = sa.select(own.follows, sa.func.sum(own.tasks).label("tasks")).where(*recent, own.follows.is_not(None))
    sized = late.where(_APPLIED).group_by(own.follows).subquery()
    all_changed = own.memory_mib.is_distinct_from(own.requested_memory_mib) | (sized.c.tasks > own.tasks)
    changed = sa.case((all_changed, own.tasks), else_=sa.func.coalesce(sized.c.tasks, 0))
    gib_hours = sa.func.coalesce(sa.cast(own.requested_memory_mib, sa.Double) * own.requested_time_limit_s, 0)
    figures = {"tasks": own.tasks, "changed": changed}
    figures |= {f"{name}_gib_hours": tasks * gib_hours / (1024 * HOUR) for name, tasks in figures.items()}
    sums = (sa.func.sum(figure).label(name) for name, figure in figures.items())
    query = sa.select(*own["mode", "reason", "memory_reason"], *sums).outerjoin(sized, sized.c.follows == own.token)
    query = query.where(*recent, own.follows.is_(None)).group_by(*own["mode", "reason", "memory_reason"])
    return connection.execute(query).all()
