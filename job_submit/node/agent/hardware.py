"""Gives each job its part of what the node's GPUs, RAPL and perf count."""

from collections import Counter
from collections.abc import Collection

from feature_store.node_report import Series
from job_submit.node.agent import perf
from job_submit.node.agent.gpus import Gpus, use_by
from job_submit.node.agent.processes import allowed_cpus
from job_submit.node.agent.rapl import Rapl
from job_submit.node.agent.watched_job import WatchedJob


class Hardware:
    def __init__(self, gpus: Gpus, rapl: Rapl, counters: perf.CpuCounters) -> None:
        self._gpus, self._rapl, self._counters = gpus, rapl, counters
        self._joules = rapl.joules()
        self._cpus: dict[WatchedJob, set[int]] = {}

    def __str__(self) -> str:
        found = {"NVML": self._gpus, "RAPL": self._joules is not None, "perf": self._counters}
        return ", ".join(f"{'with' if is_there else 'no'} {name}" for name, is_there in found.items())

    def keep_up(self) -> None:
        """To be called every few seconds, since RAPL's counters wrap."""
        self._joules = self._rapl.joules()

    def sample(self, due: Collection[WatchedJob], running: Collection[WatchedJob], now: float) -> None:
        if self._gpus:
            gpus = self._gpus.read()
            for job in due:
                job.add_gpus(*use_by(set(job.pids), gpus), now)
        self.keep_up()
        if self._joules is not None:
            # A second job voids the first one's span too, though that one is not due.
            for job in running:
                job.add_of_node(Series.POWER, {"node": self._joules} if len(running) == 1 else None, now)
        if self._counters:
            self._count(due, running, now)

    def _count(self, due: Collection[WatchedJob], running: Collection[WatchedJob], now: float) -> None:
        # A job keeps its CPUs, though a process may be bound to fewer or have ended.
        self._cpus = {job: self._cpus.get(job, set()) for job in running}
        for job in due:
            self._cpus[job] |= allowed_cpus(job.pids)
        jobs_on = Counter(cpu for cpus in self._cpus.values() for cpu in cpus)
        for job, cpus in self._cpus.items():
            is_alone = all(jobs_on[cpu] == 1 for cpu in cpus)
            if job in due or not is_alone:
                for series, event in ((Series.INSTRUCTIONS, perf.INSTRUCTIONS), (Series.CYCLES, perf.CYCLES)):
                    job.add_of_node(series, self._counters.totals(event, cpus) if is_alone else None, now)
