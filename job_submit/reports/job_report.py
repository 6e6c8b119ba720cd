"""Everything that `report -j JOB` shows. It is plain data of a bounded size, so that the service can send it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from math import inf

import sqlalchemy as sa
from msgspec import Struct

from feature_store.db import schema
from feature_store.db.run_table import read_runs
from feature_store.errors import SlurmfitError
from feature_store.node_report import Series
from feature_store.records import Run
from feature_store.slurm.limits import SiteLimits
from feature_store.units import DAY, format_time
from job_submit.config.settings import Settings
from job_submit.reports import live
from job_submit.reports.explanation import explain
from job_submit.reports.findings import Finding, Kind, busy_cpus, busy_gpus, findings_of
from job_submit.reports.job_ids import has_job_id
from job_submit.reports.stories import Explanation
from job_submit.reports.summary import Overview, node_size_mib, summarise
from job_submit.reports.timeline import NodeUse, RunTimeline, streamed_reports, timeline_of

RUNS_SHOWN, NODES_SHOWN = 4, 10
# An array's tasks share a request, so only the task that needed most can show that the request is too large.
_NEEDS: dict[Kind, tuple[str, Callable[[Run], float | None]]] = {
    Kind.UNUSED_MEMORY: ("used the most memory", lambda run: inf if run.out_of_memory else run.peak_memory_mib),
    Kind.IDLE_CPUS: ("kept the most CPUs busy", lambda run: busy.mean if (busy := busy_cpus(run)) else None),
    Kind.IDLE_GPUS: ("kept the most GPUs busy", lambda run: busy.most if (busy := busy_gpus(run)) else None),
    Kind.OUT_OF_TIME: ("ran longest", lambda run: run.elapsed_s),
}


class RunReport(Struct, frozen=True, kw_only=True):
    """Memory is MiB per node. CPUs and GPUs are on all nodes together."""

    job_id: str
    # A job that was requeued has several runs, which count from 1.
    number: int
    # For a task of an array, why it was picked.
    picked_because: list[str]
    state: str
    start_time: str
    elapsed_s: int
    time_limit_s: int | None
    nodes: int
    requested_memory_mib: float | None
    booked_memory_mib: float | None
    peak_memory_mib: float | None
    peak_source: str | None
    peak_trusted: bool
    cpus: int
    mean_busy_cpus: float | None
    gpus: int
    mean_busy_gpus: float | None
    most_busy_gpus: float | None
    energy_j: float | None
    timeline: RunTimeline | None
    why_no_timeline: str | None
    # The busiest first. Of many, only the busiest and the idlest.
    node_use: list[NodeUse]


class JobReport(Struct, frozen=True, kw_only=True):
    job_id: str
    user: str
    name: str
    # More than one for an array or a heterogeneous job.
    parts: int
    run_count: int
    findings: list[Finding]
    runs: list[RunReport]
    decision: Explanation | None


class JobAnswer(Struct, frozen=True):
    job: JobReport
    # None until the store has a run of the job.
    summary: Overview | None


def report_job(
    connection: sa.Connection,
    settings: Settings,
    cluster: str,
    reference: str,
    owner: str | None = None,
    conditions: Sequence[sa.ColumnElement[bool]] | None = None,
) -> JobAnswer:
    """By job id or token. With `owner`, another user's job is answered exactly like one that does not exist."""
    table, reference = schema.runs.c, reference[:64].encode("ascii", errors="replace").decode().replace("\0", "?")
    selected = [
        has_job_id(schema.runs, [reference]) | (table.token == reference),
        *([table.cluster == cluster] if conditions is None else conditions),
        *([table.user == owner] if owner else []),
    ]
    runs = _latest_job(list(read_runs(connection, *selected)))
    story = None
    with suppress(SlurmfitError):
        story = explain(
            connection, *((runs[0].cluster, reference, runs[0].user) if runs else (cluster, reference, owner))
        )
    if story and runs and not _is_of(story, runs):
        story = None
    known = runs[-1] if runs else story
    if not known:
        raise SlurmfitError(
            f"the store has no job {reference}{f' of {owner}' if owner else ''}. A job is stored once it has ended "
            "and `slurmfit ingest` has run. Check the id and any other filters."
        )
    by_part: dict[str, list[Run]] = {}
    for run in runs:
        by_part.setdefault(run.job_id, []).append(run)
    limits = live.stored_limits(connection, cluster)
    findings, shown = _examine(connection, by_part, limits)
    job = JobReport(
        job_id=(story.job_id or reference) if story and reference == story.token else reference,
        user=known.user,
        name=known.name,
        parts=len(by_part),
        run_count=len(runs),
        findings=findings,
        runs=shown,
        decision=story,
    )
    if not runs:
        return JobAnswer(job, None)
    jobs = live.read_jobs(connection, selected, node_size_mib(settings, limits))
    return JobAnswer(job, summarise(cluster, jobs, settings, limits))


def _latest_job(runs: list[Run]) -> list[Run]:
    """Job ids wrap around. A requeued run is submitted as the one before it ends, and another job much later."""
    first, ended = 0, 0
    for index, run in enumerate(runs):
        if (run.cluster, run.user) != (runs[first].cluster, runs[first].user) or run.submit_time > ended + DAY:
            first = index
        ended = max(ended, run.end_time)
    return runs[first:]


def _is_of(story: Explanation, runs: Sequence[Run]) -> bool:
    """An export without AdminComment has no tokens."""
    decided_at = datetime.fromisoformat(story.time).timestamp()
    return any(run.token == story.token for run in runs) or abs(decided_at - runs[0].submit_time) < DAY


def _examine(
    connection: sa.Connection, by_part: dict[str, list[Run]], limits: SiteLimits | None
) -> tuple[list[Finding], list[RunReport]]:
    last_runs = [runs[-1] for runs in by_part.values()]
    neediest: dict[Kind, Run] = {}
    if len(last_runs) > 1 and "_" in last_runs[0].job_id:
        for kind, (_, need) in _NEEDS.items():
            if measured := [run for run in last_runs if need(run) is not None]:
                neediest[kind] = max(measured, key=lambda run: need(run) or 0)
        picked = list(dict.fromkeys(neediest.values()))
    else:
        picked = last_runs if len(last_runs) > 1 else [run for runs in by_part.values() for run in runs][-RUNS_SHOWN:]
    findings, shown = [], []
    for run in picked:
        timeline, nodes = timeline_of(run, streamed_reports(connection, run))
        if run is by_part[run.job_id][-1]:
            found = findings_of(run, timeline, nodes, limits)
            findings += [each for each in found if neediest.get(each.kind, run) is run]
        because = [_NEEDS[kind][0] for kind, task in neediest.items() if task is run]
        why = None if timeline else _why_no_timeline(connection, run, bool(nodes))
        shown.append(_run_report(run, by_part[run.job_id].index(run) + 1, because, timeline, why, nodes))
    return findings, shown


def _why_no_timeline(connection: sa.Connection, run: Run, reported: bool) -> str:
    if reported:
        return "The run ended before the agent could take a sample."
    if run.peak_from_agent:
        return "The store no longer has the agent's report. It keeps each for `ingest.report_retention`."
    reports = schema.node_reports.c
    of_cluster = reports.cluster == run.cluster
    raw_id = run.raw_job_id or (int(run.job_id) if run.job_id.isdecimal() else 0)
    during = (reports.start_time <= run.end_time, reports.end_time >= run.start_time)
    not_linked = sa.exists().where(of_cluster, reports.raw_job_id == raw_id, reports.job_id.is_(None), *during)
    if connection.scalar(sa.select(not_linked)):
        return "The agent's report has arrived, and will show after the next `slurmfit ingest`."
    first = connection.scalar(sa.select(sa.func.min(reports.end_time)).where(of_cluster))
    if first is None:
        return "Timelines come from `slurmfit agent`, and no node of this cluster has reported to the store."
    if first > run.end_time:
        return "The run ended before the earliest report that the store has from `slurmfit agent`."
    return "No agent has reported this run. It may have been too brief, or its nodes' agents were down or are late."


def _run_report(
    run: Run, number: int, because: list[str], timeline: RunTimeline | None, why: str | None, nodes: list[NodeUse]
) -> RunReport:
    cpus, gpus = busy_cpus(run, timeline), busy_gpus(run, timeline) if run.gpus else None
    nodes = sorted(nodes, key=lambda each: -each.means.get(Series.GPUS if run.gpus else Series.CPUS, -1))
    booked_mib = run.applied_memory_mib or run.requested_memory_mib
    return RunReport(
        job_id=run.job_id,
        number=number,
        picked_because=because,
        state="OUT_OF_MEMORY" if run.out_of_memory else run.state,
        start_time=format_time(run.start_time),
        elapsed_s=run.elapsed_s,
        time_limit_s=run.time_limit_s,
        nodes=run.nodes,
        requested_memory_mib=run.requested_memory_mib,
        # 1 MiB stands for a size that was lost when the run was requeued.
        booked_memory_mib=None if run.applied_memory_mib == 1 else booked_mib,
        peak_memory_mib=run.peak_memory_mib,
        peak_source=run.peak_source,
        peak_trusted=run.peak_trusted,
        cpus=run.cpus,
        mean_busy_cpus=cpus.mean if cpus else None,
        gpus=run.gpus,
        mean_busy_gpus=gpus.mean if gpus else None,
        most_busy_gpus=gpus.most if gpus else None,
        energy_j=run.energy_j,
        timeline=timeline,
        why_no_timeline=why,
        node_use=nodes if len(nodes) <= NODES_SHOWN else nodes[: NODES_SHOWN // 2] + nodes[-NODES_SHOWN // 2 :],
    )
