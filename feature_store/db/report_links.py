"""Ties node reports to their runs, whichever came first, and gives the runs what the agents measured."""

import sqlalchemy as sa

from feature_store.agent_figures import AGENT_FIELDS, with_agent_figures
from feature_store.db.clusters import lock_state, next_revision
from feature_store.db.node_reports import reports_of
from feature_store.db.run_table import read_runs
from feature_store.db.schema import node_reports, runs

_report, _run = node_reports.c, runs.c


def link_reports(connection: sa.Connection, cluster: str) -> None:
    """Comes before the features are refreshed, so that a run is seldom folded in with accounting's peak first."""
    if connection.scalar(sa.select(_report.node).where(_report.cluster == cluster).limit(1)) is None:
        return
    folded_through = lock_state(connection, cluster).features_revision
    touched = _link_new_reports(connection, cluster)
    # A fuller copy from accounting has overwritten what the agents gave.
    has_report = sa.exists().where(*(_report[name] == _run[name] for name in ("cluster", "job_id", "submit_time")))
    overwritten = sa.select(*_run["job_id", "submit_time"]).where(
        _run.cluster == cluster, _run.revision > folded_through, _run.corrected, has_report
    )
    touched |= {(job_id, submit_time) for job_id, submit_time in connection.execute(overwritten)}
    revision = next_revision(connection, cluster).revision if touched else 0
    for job_id, submit_time in sorted(touched):
        is_run = (_run.cluster == cluster, _run.job_id == job_id, _run.submit_time == submit_time)
        (run,) = read_runs(connection, *is_run)
        measured = with_agent_figures(run, reports_of(connection, run))
        if measured != run:
            figures = {name: getattr(measured, name) for name in AGENT_FIELDS}
            corrected = _run.corrected | (_run.revision <= folded_through)
            connection.execute(sa.update(runs).where(*is_run).values(**figures, revision=revision, corrected=corrected))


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
