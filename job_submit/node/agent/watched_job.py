"""Follows one job on one node, from its cgroup's first appearance to its report."""

import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from feature_store.node_report import NodeReport, Series
from job_submit.node.agent import processes
from job_submit.node.agent.cgroups import JobCgroup
from job_submit.node.agent.timeline import Timeline

MIB = 2**20
# Running totals, by whatever each is counted for: a step, a CPU or the whole job. None is unknown.
Totals = Mapping[Any, float] | None


class WatchedJob:
    def __init__(self, cgroup: JobCgroup, node: str, created_at: float, watching_since: float, now: float) -> None:
        self.cgroup, self.node = cgroup, node
        self.job_id: int | None = None
        self.pids: list[int] = []
        # Becomes readable when the job's oldest process ends, which is the last chance to look at the cgroup.
        self.end_signal: int | None = None
        self.oldest: processes.Process | None = None
        self._uid: int | None = None
        self._steps: dict[str, list[int]] = {}
        self._slurmstepds: dict[str, int] = {}
        self.find_processes()
        # A cgroup's times are reset if the kernel drops it from its cache.
        started_at = min(now, created_at, self.oldest.start_time if self.oldest else now)
        self.whole = started_at > watching_since
        # What a job did before it was watched is unknown, or in the report of the agent before this one.
        self.start_time = started_at if self.whole else now
        self.looked_at = self._gauges_at = self.start_time
        self._timeline = Timeline()
        self._totals: dict[Series, tuple[float, Totals]] = {}
        self._peak_bytes: int | None = None
        self._most_charged = self._reclaimable = self._io_at_sample = 0

    def find_processes(self) -> None:
        # slurmstepd, and so its counts, outlive the last step's cgroup.
        listed = self.cgroup.pids_by_step() or {step: [] for step in self._steps}
        # A process leaves the cgroup when it ends, but keeps its counts until its parent has waited for it.
        self._steps = {
            step: pids + processes.existing(set(self._steps.get(step, ())) - set(pids)) for step, pids in listed.items()
        }
        self.pids = list(chain(*self._steps.values()))
        self._slurmstepds = {
            step: pid
            for step, pids in self._steps.items()
            if (pid := self._slurmstepds.get(step) or processes.slurmstepd_of(pids))
        }
        self.job_id = self.job_id or self.cgroup.job_id()
        self._uid = self._uid or processes.owner_of(self.pids)
        if self.oldest is None:
            own = [each for each in processes.read_processes(list(chain(*listed.values()))) if not each.is_slurmstepd]
            self.oldest = min(own, key=lambda each: each.started_after_boot_s, default=None)
            # Linux has had this call since 5.3.
            with suppress(OSError):
                self.end_signal = self.oldest and os.pidfd_open(self.oldest.pid)

    def forget_oldest(self) -> None:
        if self.end_signal is not None:
            os.close(self.end_signal)
        self.end_signal = self.oldest = None

    def look_at_memory(self, now: float) -> None:
        most_charged, memory = self.cgroup.most_charged(), self.cgroup.memory()
        if memory:
            high = max(memory.held, self._high_since_last_look(most_charged or 0, memory.held, memory.cache))
            self._peak_bytes = max(high, self._peak_bytes or 0)
            span = (self.looked_at - self.start_time, now - self.start_time)
            self._timeline.add(Series.MEMORY, memory.held / MIB, *span, high=high / MIB)
            self._timeline.add(Series.CACHE, memory.cache / MIB, *span)
        self.looked_at = now

    def _high_since_last_look(self, most_charged: int, held: int, cache: int) -> int:
        """What the job must have held when the kernel's high-water mark rose: the mark, less all that can be cache."""
        before, has_risen = self._reclaimable, most_charged > self._most_charged
        self._most_charged = most_charged
        self._reclaimable = cache + (self.cgroup.kernel_bytes() if has_risen else 0)
        if not has_risen or most_charged - max(before, self._reclaimable) <= max(held, self._peak_bytes or 0) + MIB:
            return 0
        # A file can have been written and deleted since.
        self.find_processes()
        moved = sum(map(sum, self._io_by_step().values())) - self._io_at_sample
        return most_charged - max(before + max(0, moved), self._reclaimable)

    def _step_pids(self) -> dict[str, set[int]]:
        return {step: {pid, *self._steps[step]} for step, pid in self._slurmstepds.items()}

    def _io_by_step(self) -> dict[str, tuple[int, int]]:
        return {step: counts for step, pids in self._step_pids().items() if (counts := processes.io_bytes(pids))}

    def sample(self, now: float) -> None:
        self.find_processes()
        io, cpu_s, stalled_s = self._io_by_step(), self.cgroup.cpu_s(), self.cgroup.stalled_s()
        self.look_at_memory(now)
        self._io_at_sample = sum(map(sum, io.values()))
        self._add_own(Series.READ, {step: counts[0] / MIB for step, counts in io.items()}, now)
        self._add_own(Series.WRITE, {step: counts[1] / MIB for step, counts in io.items()}, now)
        self._add_own(Series.CPUS, self._cpu_s_by_step() if cpu_s is None else {"job": cpu_s}, now)
        self._add_own(Series.PRESSURE, None if stalled_s is None else {"job": stalled_s}, now)

    def _cpu_s_by_step(self) -> Totals:
        steps = self._step_pids().items()
        return {step: sum(each.cpu_s for each in processes.read_processes(pids)) for step, pids in steps}

    def _add_own(self, series: Series, totals: Totals, now: float) -> None:
        """For counts that start from nothing with the job or its step. A moment without them leaves no hole."""
        if totals:
            since, before = self._totals.get(series, (self.start_time, None))
            before = {key: (before or {}).get(key, 0) for key in totals}
            totals = {key: max(totals[key], before[key]) for key in totals}
            self._add_rate(series, sum(totals.values()) - sum(before.values()), since, now)
            self._totals[series] = (now, totals)

    def add_of_node(self, series: Series, totals: Totals, now: float) -> None:
        """For the node's counters, which tell of this job only while it has had them to itself."""
        since, before = self._totals.get(series, (now, None))
        if totals and before and (keys := totals.keys() & before.keys()):
            self._add_rate(series, sum(totals[key] - before[key] for key in keys), since, now)
        self._totals[series] = (now, totals)

    def _add_rate(self, series: Series, amount: float, since: float, now: float) -> None:
        if now > since:
            self._timeline.add(series, amount / (now - since), since - self.start_time, now - self.start_time)

    def add_gpus(self, busy: float | None, held_bytes: float | None, now: float) -> None:
        span = (self._gauges_at - self.start_time, now - self.start_time)
        self._timeline.add(Series.GPUS, busy, *span)
        self._timeline.add(Series.GPU_MEMORY, held_bytes and held_bytes / MIB, *span)
        self._gauges_at = now

    def report(self, end_time: float) -> NodeReport | None:
        """None for a job that ended before its id could be read."""
        if not self.job_id:
            return None
        return NodeReport(
            node=self.node,
            raw_job_id=self.job_id,
            uid=self._uid,
            start_time=self.start_time,
            end_time=max(self.start_time, end_time),
            whole=self.whole,
            peak_memory_mib=self._peak_bytes and self._peak_bytes / MIB,
            step_s=self._timeline.step_s,
            tracks=self._timeline.tracks(),
        )
