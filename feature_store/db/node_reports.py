"""Stores what node agents report, and reads it back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import sqlalchemy as sa
from msgspec.structs import replace

from feature_store.db.forgotten import lock_forgotten
from feature_store.db.schema import node_reports
from feature_store.db.store import upsert
from feature_store.node_report import NodeReport, pack_report, unpack_report
from feature_store.records import Run

_WRITTEN = ("cluster", "raw_job_id", "node", "start_time", "end_time", "user", "report", "expires")
_ID_DIGITS = 10


def write_reports(connection: sa.Connection, cluster: str, owned: Sequence[tuple[str, NodeReport]]) -> int:
    """Takes each report with its job's owner. One that is sent again is stored once. Returns how many were new."""
    forgotten = lock_forgotten(connection)
    rows = {
        (cluster, each.raw_job_id, each.node, int(each.start_time)): (int(each.end_time), user, pack_report(each))
        for user, each in owned
        if not forgotten.covers(user, each.start_time)
    }
    return upsert(connection, node_reports, _WRITTEN, [(*key, *rows[key], True) for key in sorted(rows)])


def remove_reports_of(connection: sa.Connection, cluster: str, runs: Sequence[Run]) -> None:
    """For runs that will not be stored. A report cannot always name its owner, and never knows when the job came."""
    column = node_reports.c
    of_run = sa.delete(node_reports).where(
        column.cluster == cluster,
        column.job_id.is_(None),
        column.raw_job_id == sa.bindparam("id"),
        column.start_time <= sa.bindparam("end"),
        column.end_time >= sa.bindparam("start"),
    )
    spans = [
        {"id": run.raw_job_id or int(run.job_id), "start": run.start_time, "end": run.end_time}
        for run in runs
        if run.raw_job_id or (run.job_id.isdecimal() and len(run.job_id) <= _ID_DIGITS)
    ]
    if spans:
        connection.execute(of_run, spans)


def reports_of(connection: sa.Connection, run: Run) -> list[NodeReport]:
    """By node and then by time. A node has several if the agent was restarted, or if the job left it between steps."""
    return [report for key, report in _read(connection, [run]) if key == (run.job_id, run.submit_time)]


def totals_by_run(connection: sa.Connection, runs: Sequence[Run]) -> defaultdict[tuple[str, int], list[NodeReport]]:
    """By job id and time of submission. The series' points are left out, since a wide job has millions."""
    found = defaultdict(list)
    for key, report in _read(connection, runs):
        tracks = {series: replace(track, highs=[]) for series, track in report.tracks.items()}
        found[key].append(replace(report, tracks=tracks))
    return found


def _read(connection: sa.Connection, runs: Sequence[Run]) -> Iterator[tuple[tuple[str, int], NodeReport]]:
    """For every run with the id of one of these, which are of one cluster."""
    column = node_reports.c
    query = sa.select(*column["job_id", "submit_time", "report"]).where(
        column.cluster == runs[0].cluster, column.job_id.in_([run.job_id for run in runs])
    )
    for job_id, submit_time, packed in connection.execute(query.order_by(*column["node", "start_time"])):
        yield (job_id, submit_time), unpack_report(packed)
