"""Ties node reports to their runs, whichever came first, and gives the runs what the agents measured."""

import sqlalchemy as sa

from feature_store.agent_figures import AGENT_FIELDS, with_agent_figures
from feature_store.db.clusters import lock_state, next_revision
from feature_store.db.node_reports import totals_by_run
from feature_store.db.run_table import read_runs
from feature_store.db.schema import node_reports, runs
from feature_store.records import Run

_report, _run = node_reports.c, runs.c
_JOBS_AT_ONCE = 200


def link_reports(connection: sa.Connection, cluster: str) -> None:
    """Comes before the features are refreshed, so that a run is seldom folded in with accounting's peak first."""
    if connection.scalar(sa.select(_report.node).where(_report.cluster == cluster).limit(1)) is None:
        return
    folded_through = lock_state(connection, cluster).features_revision
    touched = _link_new_reports(connection, cluster)
    # A fuller copy from accounting can change what the reports show of a run.
    has_report = sa.exists().where(*(_report[name] == _run[name] for name in ("cluster", "job_id", "submit_time")))
    overwritten = sa.select(*_run["job_id", "submit_time"]).where(
        _run.cluster == cluster, _run.revision > folded_through, _run.corrected, has_report
    )
    touched |= {(job_id, submit_time) for job_id, submit_time in connection.execute(overwritten)}
    revision = next_revision(connection, cluster).revision if touched else 0
    job_ids = sorted({job_id for job_id, _ in touched})
    for at in range(0, len(job_ids), _JOBS_AT_ONCE):
        in_batch = _run.job_id.in_(job_ids[at : at + _JOBS_AT_ONCE])
        batch = list(read_runs(connection, _run.cluster == cluster, in_batch))
        reports = totals_by_run(connection, batch)
        measured = [with_agent_figures(run, reports[run.job_id, run.submit_time]) for run in batch]
        if changed := [new for new, old in zip(measured, batch, strict=True) if new != old]:
            _write_figures(connection, changed, revision, folded_through)


def _write_figures(connection: sa.Connection, measured: list[Run], revision: int, folded_through: int) -> None:
    key = ("cluster", "job_id", "submit_time")
    update = sa.update(runs).where(*(_run[name] == sa.bindparam(f"its_{name}") for name in key))
    rows = [
        {f"its_{name}": getattr(run, name) for name in key} | {name: getattr(run, name) for name in AGENT_FIELDS}
        for run in measured
    ]
    # The run keeps its groups, so the refresh only replaces its entry in each.
    corrected = _run.corrected & (_run.revision > folded_through)
    first_revision = sa.func.coalesce(_run.first_revision, _run.revision)
    connection.execute(update.values(revision=revision, first_revision=first_revision, corrected=corrected), rows)


def _link_new_reports(connection: sa.Connection, cluster: str) -> set[tuple[str, int]]:
    """Returns the runs that gained one. Reruns share an id, so a report goes to the run with which it overlaps most."""
    overlapping = (_report.start_time <= _run.end_time, _report.end_time >= _run.start_time)
    same_owner = (_report.user == "") | (_report.user == _run.user)
    candidates = sa.select(
        *_report["raw_job_id", "node", "start_time", "end_time"],
        *_run["job_id", "submit_time", "user", "start_time", "end_time"],
    ).where(_report.cluster == cluster, _report.job_id.is_(None), _run.cluster == cluster, same_owner, *overlapping)
    best: dict[tuple[int, str, int], tuple[int, str, int, str]] = {}
    for same_job in (_run.job_id == sa.cast(_report.raw_job_id, sa.Text), _run.raw_job_id == _report.raw_job_id):
        for row in connection.execute(candidates.where(same_job)):
            raw_id, node, start, end, job_id, submit_time, user, run_start, run_end = row
            match = (min(end, run_end) - max(start, run_start), job_id, submit_time, user)
            best[raw_id, node, start] = max(match, best.get((raw_id, node, start), match))
    if best:
        key = ("raw_job_id", "node", "start_time")
        is_report = (_report[name] == sa.bindparam(f"its_{name}") for name in key)
        names = (*(f"its_{name}" for name in key), "job_id", "submit_time", "user")
        rows = [dict(zip(names, (*report, *match[1:]), strict=True)) for report, match in best.items()]
        connection.execute(sa.update(node_reports).where(_report.cluster == cluster, *is_report), rows)
    return {(job_id, submit_time) for _, job_id, submit_time, _ in best.values()}
