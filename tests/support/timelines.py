"""Runs, and the reports that their nodes' agents would have sent."""

from feature_store.db.ingest import store_runs
from feature_store.db.node_reports import write_reports
from feature_store.db.report_links import link_reports
from feature_store.node_report import NodeReport, Track
from tests.support.runs import START, run


def healthy_run(number=1, **changes):
    """Keeps 8 CPUs on each node busy for an hour, with 6G of its 8G."""
    cpus = changes.pop("cpus", 8 * changes.get("nodes", 1))
    usual = {"elapsed_s": 3600, "peak_memory_mib": 6144.0, "cpus": cpus, "requested_cpus": cpus}
    return run(number, **usual | changes)


def node_report(of, node="n1", part=(0, 1), points=60, **series):
    """Each series is a constant, or a function of the share of the run that has passed. `part` is what was watched."""
    first, last = part
    stay_s, tracks = (last - first) * of.elapsed_s, {}
    for name, value in ({"memory_mib": 6144, "cpus": 7.9} | series).items():
        shares = [first + (last - first) * point / points for point in range(points)]
        highs = [value(share) if callable(value) else value for share in shares]
        if known := [high for high in highs if high is not None]:
            tracks[name] = Track(highs=highs, mean=sum(known) / len(known), known_s=stay_s * len(known) / points)
    return NodeReport(
        node=node,
        raw_job_id=of.raw_job_id or int(of.job_id),
        uid=1000,
        start_time=of.start_time + first * of.elapsed_s,
        end_time=of.start_time + last * of.elapsed_s,
        whole=part == (0, 1),
        peak_memory_mib=max(filter(None, tracks["memory_mib"].highs)) if "memory_mib" in tracks else None,
        step_s=stay_s / points,
        tracks=tracks,
    )


def store_with_reports(store, runs, reports=()):
    store_runs(store, runs, "demo", START)
    with store.transaction() as connection:
        write_reports(connection, "demo", [("", report) for report in reports])
        link_reports(connection, "demo")
