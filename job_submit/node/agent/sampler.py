"""Keeps track of a host's jobs, and decides which to look at when."""

import heapq
import select
import socket
import time
from collections.abc import Collection
from contextlib import suppress

from feature_store.node_report import NodeReport
from job_submit.node.agent.cgroups import NodeCgroup, find_nodes
from job_submit.node.agent.hardware import Hardware
from job_submit.node.agent.watched_job import WatchedJob

TICK_S = 1
# Between samples, memory is looked at each second for this many jobs in turn, which bounds the cost on a crowded node.
LOOKS_PER_TICK = 8
# After a longer stall, of the agent or of the clock, the jobs count as seen in part.
LONGEST_STALL_S = 5


class Sampler:
    def __init__(self, mount_point: str, node_name: str | None, interval_s: int, hardware: Hardware) -> None:
        self._mount_point, self._node_name, self._interval_s = mount_point, node_name, interval_s
        self._hardware = hardware
        self.nodes: list[NodeCgroup] = []
        # By the cgroup's path and inode, since a rerun has the same path.
        self._jobs: dict[tuple[str, int], WatchedJob] = {}
        self._ticks, self._ticked_at = 0, time.time()
        self._started_at = self._ticked_at - TICK_S

    @property
    def jobs(self) -> Collection[WatchedJob]:
        return self._jobs.values()

    def tick(self, now: float) -> list[NodeReport]:
        """Returns the reports of the jobs that have ended."""
        is_due, has_stalled = self._ticks % self._interval_s == 0, not 0 <= now - self._ticked_at < LONGEST_STALL_S
        self._ticks, self._ticked_at = self._ticks + 1, now
        for job in self.jobs if has_stalled else ():
            job.whole = False
        ended = self._update_jobs(now, look_for_nodes=is_due or not self.nodes)
        # A job with no process yet, or none any more, is about to change.
        self._sample([job for job in self.jobs if is_due or not job.oldest or job.looked_at == job.start_time], now)
        for job in heapq.nsmallest(LOOKS_PER_TICK, self.jobs, key=lambda job: job.looked_at):
            if job.looked_at != now:
                job.look_at_memory(now)
        self._hardware.keep_up()
        return _reports(ended, now)

    def _update_jobs(self, now: float, look_for_nodes: bool) -> list[WatchedJob]:
        if look_for_nodes:
            found = find_nodes(self._mount_point)
            self.nodes = [
                node for node in found if None in (node.name, self._node_name) or node.name == self._node_name
            ]
        listed = {(entry.path, entry.inode()): (node, entry) for node in self.nodes for entry in node.job_entries()}
        watching_since = max(self._started_at, now - LONGEST_STALL_S)
        for key in listed.keys() - self._jobs.keys():
            node, entry = listed[key]
            with suppress(FileNotFoundError):
                name = node.name or self._node_name or socket.gethostname().partition(".")[0]
                self._jobs[key] = WatchedJob(node.job_at(entry.path), name, entry.stat().st_mtime, watching_since, now)
        return [self._jobs.pop(key) for key in self._jobs.keys() - listed.keys()]

    def _sample(self, due: list[WatchedJob], now: float) -> None:
        for job in due:
            job.sample(now)
        if due:
            self._hardware.sample(due, self.jobs, now)

    def wait(self, seconds: float) -> None:
        """Meanwhile takes a last sample of each job that ends, in the moment before Slurm removes its cgroup."""
        deadline, poller = time.monotonic() + seconds, select.poll()
        by_signal = {job.end_signal: job for job in self.jobs if job.end_signal is not None}
        for descriptor in by_signal:
            poller.register(descriptor, select.POLLIN)
        while (left_s := deadline - time.monotonic()) > 0:
            ending = []
            for descriptor, _ in poller.poll(1000 * left_s):
                poller.unregister(descriptor)
                ending.append(by_signal[descriptor])
            self._sample(ending, time.time())
            for job in ending:
                job.forget_oldest()

    def stop(self, now: float) -> list[NodeReport]:
        """The reports of jobs that have ended, and what there is of the others."""
        finished = self.tick(now)
        for job in self.jobs:
            job.whole = False
        return finished + _reports(list(self.jobs), now)


def _reports(jobs: list[WatchedJob], now: float) -> list[NodeReport]:
    for job in jobs:
        job.forget_oldest()
    return [report for job in jobs if (report := job.report(now))]
