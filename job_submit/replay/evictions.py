"""Which jobs with a loan would have been evicted. docs/replay.md describes the model, which is a harsh one."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pandas as pd
from msgspec.structs import replace

from feature_store.features.unfinished import Unfinished
from job_submit.replay.scores import Fitted

# Sums of sizes are not exact.
_SLACK_MIB = 1e-3
# A job's index, start, end, CPUs, booking and use.
_Stay = tuple[int, int, int, int, float, float]


@dataclass
class _Node:
    unbooked_mib: float
    unused_mib: float
    # By index: the booking, the use, the start and the CPUs of each job.
    jobs: dict[int, tuple[float, float, int, int]] = field(default_factory=dict)

    def add(self, index: int, booking: float, use: float, start: int, cpus: int) -> None:
        self.jobs[index] = (booking, use, start, cpus)
        self.unbooked_mib, self.unused_mib = self.unbooked_mib - booking, self.unused_mib - use

    def remove(self, index: int) -> None:
        booking, use, _, _ = self.jobs.pop(index)
        self.unbooked_mib, self.unused_mib = self.unbooked_mib + booking, self.unused_mib + use


def with_evictions(jobs: list[Fitted], node_mib: float | None = None) -> list[Fitted]:
    """Marks the loans that are evicted, on nodes of this size or else as large as the largest request."""
    if not any(job.lent for job in jobs):
        return jobs
    evicted = set(evicted_indexes(jobs, node_mib or max(job.run.requested_memory_mib or 0 for job in jobs)))
    return [replace(job, evicted=True) if index in evicted else job for index, job in enumerate(jobs)]


def evicted_indexes(jobs: list[Fitted], node_mib: float) -> Iterable[int]:
    def stay(index: int, job: Fitted) -> _Stay:
        run, booking = job.run, job.memory_mib or 0
        most = (run.requested_memory_mib or 0) if job.lent else booking
        use = min(most, run.killed_at_mib or run.peak_memory_mib or 0)
        return index, run.start_time, run.end_time, run.cpus, booking, use

    return _evicted(sorted(map(stay, range(len(jobs)), jobs), key=lambda each: each[1]), node_mib)


def evicted_rows(jobs: pd.DataFrame, node_mib: float | None) -> list[int]:
    """The same for a table of jobs. Returns labels of its index."""
    asked, booking = jobs.requested_memory_mib.fillna(0), jobs.given_mib.fillna(0)
    need = jobs.killed_at_mib.where(jobs.killed_at_mib > 0, jobs.peak_memory_mib).fillna(0)
    stays = jobs[["start_time", "end_time", "cpus"]].assign(
        booking=booking, use=need.clip(upper=asked.where(jobs.lent, booking))
    )
    return list(_evicted(stays.sort_values("start_time", kind="stable").itertuples(name=None), node_mib or asked.max()))


def _evicted(stays: Iterable[_Stay], node_mib: float) -> Iterator[int]:
    """Each job starts when it did, on the node that its booking fills best, and holds its peak throughout."""
    nodes: list[_Node] = []
    # The unbooked memory and the number of each node, in order.
    by_room: list[tuple[float, int]] = []
    running = Unfinished[tuple[int, int]]()
    for index, now, end, cpus, booking, use in stays:
        for ended, number in running.ended_before(now + 1):
            if ended in (node := nodes[number]).jobs:
                del by_room[bisect_left(by_room, (node.unbooked_mib, number))]
                node.remove(ended)
                insort(by_room, (node.unbooked_mib, number))
        booking = min(node_mib, booking)
        if (best := bisect_left(by_room, (booking - _SLACK_MIB, 0))) == len(nodes):
            by_room.append((node_mib, len(nodes)))
            nodes.append(_Node(node_mib, node_mib))
        node = nodes[number := by_room.pop(best)[1]]
        node.add(index, booking, min(node_mib, use), now, cpus)
        running.add(end, (index, number))
        while node.unused_mib < -_SLACK_MIB:
            work = {each: (now - start) * on for each, (booked, used, start, on) in node.jobs.items() if used > booked}
            # The borrower that loses least work.
            node.remove(victim := min(work, key=work.__getitem__))
            yield victim
        insort(by_room, (node.unbooked_mib, number))
