"""How long loans would have been paused, if each job had started when it really did."""

from collections.abc import Sequence
from math import ceil, inf

import pandas as pd
from msgspec.structs import replace

from job_submit.replay.nodes import Demand, Nodes, assumed_node_mib
from job_submit.replay.scores import Fitted


def demand_of(job: Fitted) -> Demand:
    run, booking_mib = job.run, job.memory_mib or 0
    return Demand(
        cpus=run.cpus // run.nodes,
        booking_mib=booking_mib,
        request_mib=(run.requested_memory_mib or 0) if job.lent else booking_mib,
        peak_mib=run.killed_at_mib or run.peak_memory_mib or 0,
        run_s=run.elapsed_s,
    )


def with_pauses(jobs: Sequence[Fitted], node_mib: float | None = None) -> list[Fitted]:
    """On nodes of this size, or else of an assumed one. Whether a job with no peak would have waited is unknown."""
    if not any(job.lent for job in jobs):
        return list(jobs)
    starts = sorted((job.run.start_time, index, demand_of(job)) for index, job in enumerate(jobs))
    waits_s = _waits_s(starts, node_mib)
    return [replace(job, paused_s=waits_s[index]) if job.lent else job for index, job in enumerate(jobs)]


def paused_seconds(jobs: pd.DataFrame, node_mib: float | None) -> "pd.Series[int]":
    """The same for a table of jobs."""
    jobs = jobs.sort_values("start_time", kind="stable")
    asked, booking = jobs.requested_memory_mib.fillna(0), jobs.given_mib.fillna(0)
    peak = jobs.killed_at_mib.where(jobs.killed_at_mib > 0, jobs.peak_memory_mib).fillna(0)
    demands = map(Demand, jobs.cpus // jobs.nodes, booking, asked.where(jobs.lent, booking), peak, jobs.elapsed_s)
    waits_s = _waits_s(list(zip(jobs.start_time, jobs.index, demands, strict=True)), node_mib)
    return pd.Series(waits_s).where(jobs.lent, 0)


def _waits_s(starts: Sequence[tuple[int, int, Demand]], node_mib: float | None) -> dict[int, int]:
    if node_mib:
        nodes = Nodes(ceil(node_mib))
    else:
        demands = [demand for _, _, demand in starts]
        largest_mib = max(1, *(each.request_mib for each in demands))
        node_mib = assumed_node_mib(largest_mib)
        nodes = Nodes(ceil(node_mib), max(each.cpus for each in demands) * node_mib // largest_mib)
    waits_s: dict[int, int] = {}
    for time, number, demand in starts:
        waits_s.update(nodes.advance(time))
        nodes.place(number, demand, time)
    waits_s.update(nodes.advance(inf))
    return waits_s | {number: 0 for _, number, demand in starts if not demand.peak_mib}
