"""Which jobs with a loan would have been evicted. docs/replay.md describes the model, which is a harsh one."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from feature_store.features.unfinished import Unfinished
from job_submit.replay.scores import Fitted

# Sums of sizes are not exact.
_SLACK_MIB = 1e-3


@dataclass
class _Node:
    unbooked_mib: float
    unused_mib: float
    # By index: the booking and the use of each job.
    jobs: dict[int, tuple[float, float]] = field(default_factory=dict)

    def add(self, index: int, booking: float, use: float) -> None:
        self.jobs[index] = (booking, use)
        self.unbooked_mib, self.unused_mib = self.unbooked_mib - booking, self.unused_mib - use

    def remove(self, index: int) -> None:
        booking, use = self.jobs.pop(index, (0, 0))
        self.unbooked_mib, self.unused_mib = self.unbooked_mib + booking, self.unused_mib + use


def with_evictions(jobs: list[Fitted], node_mib: float | None = None) -> list[Fitted]:
    """Marks the loans that are evicted, on nodes of this size or else as large as the largest request."""
    if not any(job.lent for job in jobs):
        return jobs
    evicted = set(evicted_indexes(jobs, node_mib or max(job.run.requested_memory_mib or 0 for job in jobs)))
    return [replace(job, evicted=True) if index in evicted else job for index, job in enumerate(jobs)]


def evicted_indexes(jobs: list[Fitted], node_mib: float) -> Iterable[int]:
    """Each job starts when it did, on the node that its booking fills best, and holds its peak throughout."""
    nodes: list[_Node] = []
    placed: dict[int, _Node] = {}
    running = Unfinished[int]()
    for index, job in sorted(enumerate(jobs), key=lambda pair: pair[1].run.start_time):
        now, booking = job.run.start_time, min(node_mib, job.memory_mib or 0)
        for ended in running.ended_before(now + 1):
            placed.pop(ended).remove(ended)
        roomy = (node for node in nodes if node.unbooked_mib >= booking - _SLACK_MIB)
        if not (node := min(roomy, key=lambda node: node.unbooked_mib, default=None)):
            nodes.append(node := _Node(node_mib, node_mib))
        most = min(node_mib, job.run.requested_memory_mib or 0) if job.lent else booking
        node.add(index, booking, min(most, job.run.killed_at_mib or job.run.peak_memory_mib or 0))
        placed[index] = node
        running.add(job.run.end_time, index)
        while node.unused_mib < -_SLACK_MIB:
            borrowers = [each for each, (booked, used) in node.jobs.items() if used > booked]
            # The one that loses least work.
            victim = min(borrowers, key=lambda each: jobs[each].run.cpus * (now - jobs[each].run.start_time))
            node.remove(victim)
            yield victim
