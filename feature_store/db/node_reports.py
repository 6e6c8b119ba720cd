"""Stores what node agents report, and reads it back."""

from collections import defaultdict
from collections.abc import Sequence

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


def totals_by_run(connection: sa.Connection, runs: Sequence[Run]) -> defaultdict[tuple[str, int], list[NodeReport]]:
    """For runs of one cluster, by job id and time of submission. A wide job has millions of points, so none is kept."""
    column, found = node_reports.c, defaultdict(list)
    query = sa.select(*column["job_id", "submit_time", "report"]).where(
        column.cluster == runs[0].cluster, column.job_id.in_([run.job_id for run in runs])
    )
    for job_id, submit_time, packed in connection.execute(query.order_by(*column["node", "start_time"])):
        report = unpack_report(packed)
        tracks = {series: replace(track, highs=[]) for series, track in report.tracks.items()}
        found[job_id, submit_time].append(replace(report, tracks=tracks))
    return found
