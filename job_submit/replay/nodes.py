"""The one model of the nodes: where jobs fit, and when a borrower waits for room. docs/replay.md describes it."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from math import ceil, inf
from typing import NamedTuple

from job_submit.node.banker import Claim, can_all_finish

# Accounting does not say when a job reached its peak. A borrower is taken to do so after this share of its run.
GROWS_AFTER = 0.25
# The memory of an ordinary compute node.
USUAL_NODE_MIB = 256 * 1024


def assumed_node_mib(largest_request_mib: float) -> float:
    """For nodes of unknown size. Requests show only a lower bound, far below the truth where all jobs are small."""
    return max(USUAL_NODE_MIB, largest_request_mib)


class Demand(NamedTuple):
    """What a job takes of each of its nodes. Its request is above its booking only if it has a loan."""

    cpus: int
    booking_mib: float
    request_mib: float
    # 0 is unknown.
    peak_mib: float
    run_s: int


@dataclass(eq=False, slots=True)
class _Job:
    number: int
    nodes: list["NodeState"]
    cpus: int
    booking: int
    request: int
    # What it must be granted for each part of its run that is still to come, and how long that part lasts.
    parts: list[tuple[int, int]]
    waiting_since: int
    waited_s: int = 0
    granted: int = 0


@dataclass(eq=False, slots=True)
class NodeState:
    number: int
    mib: int
    free_cpus: float
    unbooked: int
    ungranted: int
    begun: set[_Job] = field(default_factory=set)
    waiting: list[_Job] = field(default_factory=list)

    def has_room(self, demand: Demand) -> bool:
        fits = demand.cpus <= self.free_cpus and demand.booking_mib <= self.unbooked
        return fits and demand.request_mib <= self.mib and not self.waiting


class Nodes:
    """Nodes of one size, and any that are added. Without a count there are as many as the jobs need."""

    def __init__(self, memory_mib: int, cpus: float = inf, node_count: int | None = None) -> None:
        self._mib, self._cpus, self._is_fixed = memory_mib, cpus, node_count is not None
        self._nodes: list[NodeState] = []
        # The unbooked memory, free CPUs and number of each node, the fullest first.
        self._by_room: list[tuple[int, float, int]] = []
        self._part_ends: list[tuple[int, int, _Job]] = []
        self._order = count()
        for _ in range(node_count or 0):
            self.add(self._mib, self._cpus)

    @property
    def next_change(self) -> float:
        return self._part_ends[0][0] if self._part_ends else inf

    def place(self, number: int, demand: Demand, now: int, node_count: int = 1) -> bool:
        """On the fullest nodes with room for the booking, if there are enough. One where a job waits is closed."""
        booking = min(self._mib, ceil(demand.booking_mib))
        cpus, first = int(min(self._cpus, demand.cpus)), bisect_left(self._by_room, (booking, 0, 0))
        nodes: list[NodeState] = []
        for _, free_cpus, its_number in islice(self._by_room, first, None):
            if free_cpus >= cpus and not (node := self._nodes[its_number]).waiting:
                nodes.append(node)
                if len(nodes) == node_count:
                    break
        else:
            if self._is_fixed:
                return False
            nodes += [self.add(self._mib, self._cpus) for _ in range(node_count - len(nodes))]
        self.start(number, demand, now, nodes)
        return True

    def start(self, number: int, demand: Demand, now: int, nodes: list[NodeState]) -> None:
        size = nodes[0].mib
        booking, request = min(size, ceil(demand.booking_mib)), min(size, ceil(demand.request_mib))
        cpus = int(min(self._cpus, demand.cpus))
        job = _Job(number, nodes, cpus, booking, request, _parts(demand, booking, request), now)
        self._book(job, 1)
        self._wait(job, now)

    def advance(self, now: float) -> Iterator[tuple[int, int]]:
        """Yields the number of each job that has ended by now, and the seconds for which it waited for room."""
        while self._part_ends and self._part_ends[0][0] <= now:
            time, _, job = heapq.heappop(self._part_ends)
            if job.parts:
                self._wait(job, time)
                continue
            self._book(job, -1)
            for node in job.nodes:
                node.begun.remove(job)
                node.ungranted += job.granted
            for node in job.nodes:
                for waiting in list(node.waiting):
                    self._try_grant(waiting, time)
            yield job.number, job.waited_s

    def add(self, memory_mib: int, cpus: float) -> NodeState:
        node = NodeState(len(self._nodes), memory_mib, cpus, memory_mib, memory_mib)
        self._nodes.append(node)
        insort(self._by_room, (node.unbooked, node.free_cpus, node.number))
        return node

    def _book(self, job: _Job, times: int) -> None:
        for node in job.nodes:
            del self._by_room[bisect_left(self._by_room, (node.unbooked, node.free_cpus, node.number))]
            node.unbooked -= times * job.booking
            node.free_cpus -= times * job.cpus
            insort(self._by_room, (node.unbooked, node.free_cpus, node.number))

    def _wait(self, job: _Job, now: int) -> None:
        job.waiting_since = now
        for node in job.nodes:
            node.waiting.append(job)
        self._try_grant(job, now)

    def _try_grant(self, job: _Job, now: int) -> None:
        wanted, seconds = job.parts[0]
        for node in job.nodes:
            if not self._may_hold(node, job, wanted):
                return
        for node in job.nodes:
            node.waiting.remove(job)
            node.begun.add(job)
            node.ungranted -= wanted - job.granted
        del job.parts[0]
        job.granted, job.waited_s = wanted, job.waited_s + now - job.waiting_since
        heapq.heappush(self._part_ends, (now + seconds, next(self._order), job))

    def _may_hold(self, node: NodeState, job: _Job, wanted: int) -> bool:
        # A job that could finish first leaves the others as safe as they were, which saves sorting them.
        if job.request - job.granted <= node.ungranted:
            return True
        others = (Claim(each.request, each.granted) for each in node.begun if each is not job)
        return can_all_finish(node.mib, [*others, Claim(job.request, wanted)])


def _parts(demand: Demand, booking: int, request: int) -> list[tuple[int, int]]:
    if booking >= request:
        return [(request, demand.run_s)]
    peak, first_s = min(request, ceil(demand.peak_mib)) or booking, round(GROWS_AFTER * demand.run_s)
    return [(peak, demand.run_s)] if peak <= booking else [(booking, first_s), (peak, demand.run_s - first_s)]
