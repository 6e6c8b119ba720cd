"""How long loans would have been paused, if each job had started when it really did."""

from collections.abc import Sequence
from math import ceil, inf

import numpy as np
import pandas as pd
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from feature_store.readers.parquet import BATCH_ROWS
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


def row_of(job: Fitted) -> tuple[float, ...]:
    return job.run.start_time, *demand_of(job)


def empty_rows(count: int) -> NDArray[np.float64]:
    return np.zeros((count, 1 + len(Demand._fields)))


def with_pauses(jobs: Sequence[Fitted], node_mib: float | None = None) -> list[Fitted]:
    waits = waits_s([row_of(job) for job in jobs], node_mib).tolist()
    return [replace(job, paused_s=wait_s) if job.lent else job for job, wait_s in zip(jobs, waits, strict=True)]


def paused_seconds(jobs: pd.DataFrame, node_mib: float | None) -> "pd.Series[int]":
    """The same for a table of jobs."""
    booking = jobs.given_mib.fillna(0)
    request = jobs.requested_memory_mib.fillna(0).where(jobs.lent, booking)
    peak = jobs.killed_at_mib.where(jobs.killed_at_mib > 0, jobs.peak_memory_mib).fillna(0)
    columns = [jobs.start_time, jobs.cpus // jobs.nodes, booking, request, peak, jobs.elapsed_s]
    return pd.Series(waits_s(np.column_stack(columns), node_mib), jobs.index)


def waits_s(jobs: ArrayLike, node_mib: float | None) -> NDArray[np.int64]:
    """For the jobs' rows. The nodes have this size, or else an assumed one."""
    rows = np.asarray(jobs, float).reshape(-1, 1 + len(Demand._fields))
    starts, cpus, bookings, requests, peaks, _ = rows.T
    # Whether a job with no peak would have waited is unknown.
    waits, counted = np.zeros(len(rows), np.int64), (requests > bookings) & (peaks > 0)
    if not counted.any():
        return waits
    size_mib = node_mib or assumed_node_mib(requests.max())
    nodes = Nodes(ceil(size_mib), inf if node_mib else float(cpus.max() * size_mib // requests.max()))
    for some in np.array_split(starts.argsort(kind="stable"), ceil(len(rows) / BATCH_ROWS)):
        for number, (start, *demand) in zip(some.tolist(), rows[some].tolist(), strict=True):
            for ended, wait_s in nodes.advance(start):
                waits[ended] = wait_s
            nodes.place(number, Demand(*demand), start)
    for ended, wait_s in nodes.advance(inf):
        waits[ended] = wait_s
    return np.where(counted, waits, 0)
