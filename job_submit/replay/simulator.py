"""A queue under first-come EASY backfilling, with the cluster's CPUs and memory as two pools.

Given nodes, a job also needs room on them to start; the first job's reservation is still planned on the pools.
A job that reaches a time cap gets its own request back. One that a memory cap kills holds its place for its whole run,
then queues again as its owner asked. A paused borrower holds its place too.
"""

import heapq
from collections.abc import Sequence
from itertools import islice
from math import ceil, inf
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec import Struct

from feature_store.units import HOUR, MINUTE
from job_submit.config.settings import Replay
from job_submit.replay.nodes import Nodes
from job_submit.replay.pauses import demand_of
from job_submit.replay.planned_ends import PlannedEnds
from job_submit.replay.scores import Fitted
from job_submit.replay.workers import Advance

# Slowdown counts a shorter run as this long, or the shortest jobs would swamp it.
SLOWDOWN_BOUND_S = 10
# The jobs, in order of submission, are split into so many equal parts.
PERIODS = 10
_END, _EXTEND, _SUBMIT = range(3)


class Cluster(NamedTuple):
    cpus: int
    # 0 leaves memory out.
    memory_mib: int
    # Alike, sharing the CPUs and memory. None leaves them out.
    nodes: int | None = None


class QueueScore(Struct, frozen=True):
    mean_wait_min: float
    p99_wait_h: float
    slowdown: float
    cpu_utilisation: float
    memory_allocated: float | None
    mean_wait_min_by_period: list[float]


def most_in_use(jobs: pd.DataFrame, amounts: "pd.Series[float]") -> int:
    changes = pd.concat([amounts.set_axis(jobs.start_time), -amounts.set_axis(jobs.end_time)])
    return ceil(max(changes.groupby(level=0).sum().cumsum().max(), amounts.max()))


def simulated_cluster(jobs: pd.DataFrame, settings: Replay, logged_cpus: int | None) -> Cluster:
    requested_mib = jobs.requested_memory_mib.fillna(0) * jobs.nodes
    cpus = settings.cpus or logged_cpus or most_in_use(jobs, jobs.cpus.astype(float))
    return Cluster(
        cpus=cpus,
        memory_mib=settings.memory or (most_in_use(jobs, requested_mib) if jobs.measured.any() else 0),
        nodes=settings.nodes and min(settings.nodes, cpus),
    )


class _Queue:
    """A row for each waiting job: its time limit, CPUs, MiB and index. One array, since each event scans thousands."""

    def __init__(self) -> None:
        self._room, self._first, self.count = np.zeros((4, 0), np.int64), 0, 0
        self.columns = self._room

    def append(self, row: tuple[int, int, int, int]) -> None:
        if self._first + self.count == self._room.shape[1]:
            self._room, self._first = np.pad(self.columns, ((0, 0), (0, 1024 + self.count))), 0
        self.count += 1
        self.columns = self._room[:, self._first : self._first + self.count]
        self.columns[:, -1] = row

    def remove(self, position: int) -> None:
        """Rows mostly leave near the front, so it is those before it that move."""
        if position:
            self.columns[:, 1 : position + 1] = self.columns[:, :position]
        self._first, self.count, self.columns = self._first + 1, self.count - 1, self.columns[:, 1:]


class _Simulation:
    def __init__(self, jobs: Sequence[Fitted], cluster: Cluster, advance: Advance) -> None:
        self._coming = ((index, job) for index, job in enumerate(jobs) if job.run.cpus <= cluster.cpus)
        self._cluster, self._advance = cluster, advance
        # By index: the next to be submitted, and those that wait or run.
        self.jobs: dict[int, Fitted] = {}
        # For each job: its submission, end, run time and CPUs. All are 0 for one that is left out.
        self.ended = np.zeros((len(jobs), 4), np.int64)
        self.memory_seconds = 0
        self._free_cpus, self._free_mib, nodes = cluster
        self._nodes = Nodes(cluster.memory_mib // nodes, cluster.cpus // nodes, nodes) if nodes else None
        self._queue, self._running = _Queue(), PlannedEnds()
        self._started_at: dict[int, int] = {}
        self._reruns: set[int] = set()
        self._events: list[tuple[int, int, int]] = []
        self._expect_next_job()

    def _expect_next_job(self) -> None:
        for index, job in islice(self._coming, 1):
            self.jobs[index] = job
            heapq.heappush(self._events, (job.run.submit_time, _SUBMIT, index))

    def run(self) -> None:
        # Until something ends or is extended, jobs that could not be backfilled still cannot.
        scan_from = 0
        while event := self._next_event():
            now, kind, index = event
            job = self.jobs[index]
            if kind == _SUBMIT:
                self._enqueue(index, job)
                if index not in self._reruns:
                    self._expect_next_job()
                # Jobs that come together are tried in the same order, whether in one pass or in many.
                if self._events and self._events[0][:2] == (now, _SUBMIT):
                    continue
            else:
                scan_from = 0
                cpus, mib = self._running.remove(index)
                if kind == _EXTEND:
                    end = self._started_at[index] + (job.run.time_limit_s or 0)
                    self._running.add(index, end, cpus, mib, past_plan=job.planned)
                    continue
                self._end(index, job, now, cpus, mib)
            self._schedule(now, scan_from)
            scan_from = self._queue.count

    def _next_event(self) -> tuple[int, int, int] | None:
        # With nodes, it is they that say when a job ends.
        while self._nodes and (time := self._nodes.next_change) < inf:
            if self._events and self._events[0][0] < time:
                break
            for index, _ in self._nodes.advance(time):
                heapq.heappush(self._events, (int(time), _END, index))
        return heapq.heappop(self._events) if self._events else None

    def _enqueue(self, index: int, job: Fitted) -> None:
        run, rerun = job.run, index in self._reruns
        mib = ceil(((run.requested_memory_mib if rerun else job.memory_mib) or 0) * run.nodes)
        limit_s = (run.time_limit_s if rerun else job.time_limit_s) or run.elapsed_s
        self._queue.append((limit_s, run.cpus, min(mib, self._cluster.memory_mib), index))

    def _end(self, index: int, job: Fitted, now: int, cpus: int, mib: int) -> None:
        self._free_cpus += cpus
        self._free_mib += mib
        self.memory_seconds += mib * (now - self._started_at.pop(index))
        if job.killed and index not in self._reruns:
            self._reruns.add(index)
            heapq.heappush(self._events, (now, _SUBMIT, index))
        else:
            self.ended[index] = job.run.submit_time, now, run_time_s(job), job.run.cpus
            del self.jobs[index]
            self._advance(1)

    def _try_start(self, position: int, now: int) -> bool:
        limit_s, cpus, mib, index = self._queue.columns[:, position].tolist()
        if cpus > self._free_cpus or mib > self._free_mib:
            return False
        if self._nodes and not self._place(self._nodes, index, mib, now):
            return False
        self._queue.remove(position)
        self._free_cpus -= cpus
        self._free_mib -= mib
        self._started_at[index] = now
        self._running.add(index, now + limit_s, cpus, mib)
        run_s = run_time_s(self.jobs[index])
        if not self._nodes:
            heapq.heappush(self._events, (now + run_s + self.jobs[index].paused_s, _END, index))
        if limit_s < run_s:
            heapq.heappush(self._events, (now + limit_s, _EXTEND, index))
        return True

    def _place(self, nodes: Nodes, index: int, mib: int, now: int) -> bool:
        """A job that is too large for its nodes gets more of them, and then borrows nothing."""
        job, (all_cpus, all_mib, most) = self.jobs[index], self._cluster
        assert most
        for_cpus, for_memory = ceil(job.run.cpus / (all_cpus // most)), ceil(mib / max(1, all_mib // most))
        count = min(most, max(job.run.nodes, for_cpus, for_memory))
        demand = demand_of(job)._replace(cpus=job.run.cpus // count, booking_mib=mib // count, run_s=run_time_s(job))
        if count > 1 or not job.lent:
            demand = demand._replace(request_mib=demand.booking_mib)
        return nodes.place(index, demand, now, count)

    def _schedule(self, now: int, scan_from: int) -> None:
        queue = self._queue
        while queue.count and self._try_start(0, now):
            scan_from = 0
        position, reservation = max(1, scan_from), None
        while self._free_cpus and position < queue.count:
            waiting = queue.columns[:, position:]
            limits, cpus, mibs = waiting[0], waiting[1], waiting[2]
            fits = (cpus <= self._free_cpus) & (mibs <= self._free_mib)
            if not fits[fits.argmax()]:
                return
            start_time, spare_cpus, spare_mib = reservation or self._reserve(now)
            in_time = limits <= start_time - now
            fits &= in_time | ((cpus <= spare_cpus) & (mibs <= spare_mib))
            if not fits[first := fits.argmax()]:
                return
            taken = (0, 0) if in_time[first] else (int(cpus[first]), int(mibs[first]))
            position, reservation = position + int(first), (start_time, spare_cpus, spare_mib)
            if self._try_start(position, now):
                reservation = (start_time, spare_cpus - taken[0], spare_mib - taken[1])
            else:
                position += 1

    def _reserve(self, now: int) -> tuple[int, int, int]:
        """When the first job in the queue can start, and the CPUs and memory that it will leave over."""
        _, cpus, mib, _ = self._queue.columns[:, 0].tolist()
        return self._running.first_freeing(cpus - self._free_cpus, mib - self._free_mib, now)


def run_time_s(job: Fitted) -> int:
    asked_s = job.run.time_limit_s
    return min(job.run.elapsed_s, max(asked_s, job.time_limit_s or 0)) if asked_s else job.run.elapsed_s


def simulate(jobs: Sequence[Fitted], cluster: Cluster, advance: Advance = int) -> QueueScore | None:
    """`jobs` are in order of submission. Those wider than the cluster are left out.

    A killed job's lost run counts as waiting, and so does a pause.
    """
    simulation = _Simulation(jobs, cluster, advance)
    simulation.run()
    submitted, ended, runs_s, cpus = simulation.ended[simulation.ended.any(axis=1)].T
    if not len(ended):
        return None
    waits_s, span_s = ended - submitted - runs_s, max(1, int(ended.max() - submitted.min()))
    return QueueScore(
        mean_wait_min=float(waits_s.mean()) / MINUTE,
        p99_wait_h=int(np.sort(waits_s)[int(0.99 * len(ended))]) / HOUR,
        slowdown=float(((waits_s + runs_s) / runs_s.clip(SLOWDOWN_BOUND_S)).clip(1).mean()),
        cpu_utilisation=int(cpus @ runs_s) / cluster.cpus / span_s,
        memory_allocated=simulation.memory_seconds / cluster.memory_mib / span_s if cluster.memory_mib else None,
        mean_wait_min_by_period=[float(part.mean()) / MINUTE for part in np.array_split(waits_s, PERIODS) if len(part)],
    )
