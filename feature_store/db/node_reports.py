"""Stores what node agents report, and reads it back."""

from collections.abc import Sequence

import sqlalchemy as sa

from feature_store.db.schema import node_reports
from feature_store.db.store import upsert
from feature_store.node_report import NodeReport, pack_report, unpack_report
from feature_store.records import Run

_WRITTEN = ("cluster", "raw_job_id", "node", "start_time", "end_time", "user", "report")


def write_reports(connection: sa.Connection, cluster: str, owned: Sequence[tuple[str, NodeReport]]) -> int:
    """Takes each report with its job's owner. One that is sent again is stored once. Returns how many were new."""
    rows = {
        (cluster, each.raw_job_id, each.node, int(each.start_time)): (int(each.end_time), user, pack_report(each))
        for user, each in owned
    }
    return upsert(connection, node_reports, _WRITTEN, [key + rows[key] for key in sorted(rows)])


def reports_of(connection: sa.Connection, run: Run) -> list[NodeReport]:
    """By node and then by time. A node has several if the agent was restarted, or if the job left it between steps."""
    of_run = {"cluster": run.cluster, "job_id": run.job_id, "submit_time": run.submit_time}
    query = sa.select(node_reports.c.report).filter_by(**of_run).order_by(*node_reports.c["node", "start_time"])
    return [unpack_report(packed) for packed in connection.scalars(query)]
