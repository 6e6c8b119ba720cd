"""How much work some nodes do when all of the jobs wait for them at once, under Slurm's backfill.

Jobs are tried in order. One that cannot start reserves the whole node that will soonest have room for it, by the time
limits, and a later job may start there only if its limit ends before that.
"""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, inf
from typing import NamedTuple

from feature_store.slurm.nodes import Node
from job_submit.replay.nodes import Demand, Nodes, NodeState

# How far down the queue the scheduler looks.
DEPTH = 100


class Task(NamedTuple):
    """A job on one node."""

    demand: Demand
    limit_s: int
    gpus: float = 0
    # If a hard cap loses its first run, what it books for the second.
    rerun_mib: float | None = None


class Played(NamedTuple):
    """A task's last run, in seconds since all were submitted."""

    start: float
    end: float
    run_s: float
    cpus: int
    is_rerun: bool


class Throughput(NamedTuple):
    # The mean number of CPUs that did work which was kept, for as long as a job waited to start.
    busy_cpus: float
    all_done_s: float
    mean_wait_s: float
    paused: int
    reruns: int
    runs: Sequence[Played]


def throughput_of(runs: Sequence[Played]) -> Throughput:
    until = max(run.start for run in runs) or max(run.end for run in runs)
    work = sum(run.cpus * run.run_s * min(1, (until - run.start) / max(1, run.end - run.start)) for run in runs)
    return Throughput(
        busy_cpus=work / max(1, until),
        all_done_s=max(run.end for run in runs),
        mean_wait_s=sum(run.end - run.run_s for run in runs) / len(runs),
        paused=sum(run.end - run.start > run.run_s for run in runs),
        reruns=sum(run.is_rerun for run in runs),
        runs=runs,
    )


@dataclass(eq=False, slots=True)
class _Plan:
    """What the scheduler knows of a node."""

    node: NodeState
    # Each job's latest end, CPUs, booking and number, in order.
    running: list[tuple[int, int, float, int]] = field(default_factory=list)
    # Kept until a job starts or ends here, since the same jobs ask again at every event.
    room_at: dict[Demand, float] = field(default_factory=dict)

    def first_room(self, demand: Demand) -> float:
        if (time := self.room_at.get(demand)) is None:
            cpus, mib, time = demand.cpus - self.node.free_cpus, demand.booking_mib - self.node.unbooked, 0
            for end, its_cpus, its_mib, _ in self.running:
                if cpus <= 0 and mib <= 0:
                    break
                cpus, mib, time = cpus - its_cpus, mib - its_mib, end
            fits = cpus <= 0 and mib <= 0 and demand.request_mib <= self.node.mib
            time = self.room_at[demand] = time if fits else inf
        return time


class _Queue:
    def __init__(self, tasks: Sequence[Task], sizes: Sequence[Node], gpus: float) -> None:
        self._tasks, self._free_gpus = [_in_whole_mib(task) for task in tasks], gpus
        self._nodes = Nodes(0, node_count=0)
        self._plans = [_Plan(self._nodes.add(size.memory_mib, size.cpus)) for size in sizes]
        self._waiting = list(range(len(tasks)))
        self._started: dict[int, tuple[int, _Plan]] = {}
        self._reruns: set[int] = set()

    def play(self) -> list[Played]:
        played: list[Played] = []
        self._schedule(0)
        while self._started:
            now = int(self._nodes.next_change)
            ended = [self._end(number, now) for number, _ in self._nodes.advance(now)]
            played += filter(None, ended)
            if ended:
                self._schedule(now)
        return played

    def _schedule(self, now: int) -> None:
        # Jobs that start bring others into the scheduler's view.
        seen = None
        while seen != (last_in_view := self._waiting[:DEPTH][-1:]):
            seen = last_in_view
            self._backfill(now)

    def _backfill(self, now: int) -> None:
        unreserved = list(self._plans)
        # The nodes that could take a job, each with the longest limit that its reservation leaves room for.
        longest_s = {plan: inf for plan in self._plans if plan.node.free_cpus and not plan.node.waiting}
        any_longest_s = inf
        # Most of the queue fits nowhere, which these tell without a look at each node.
        most_cpus = max((plan.node.free_cpus for plan in longest_s), default=0)
        most_mib = max((plan.node.unbooked for plan in longest_s), default=0)
        for number in self._waiting[:DEPTH] if longest_s else ():
            demand, limit_s, gpus, _ = self._tasks[number]
            if gpus > self._free_gpus or limit_s > any_longest_s:
                continue
            may_fit = demand.cpus <= most_cpus and demand.booking_mib <= most_mib
            if not (may_fit or unreserved):
                continue
            for plan, seconds in longest_s.items() if may_fit else ():
                if limit_s <= seconds and plan.node.has_room(demand):
                    self._start(number, plan, now)
                    break
            else:
                times = [plan.first_room(demand) for plan in unreserved]
                if times and (time := min(times)) < inf and (plan := unreserved.pop(times.index(time))) in longest_s:
                    longest_s[plan] = time - now
                    any_longest_s = max(longest_s.values())

    def _start(self, number: int, plan: _Plan, now: int) -> None:
        demand, limit_s, gpus, _ = self._tasks[number]
        self._waiting.remove(number)
        self._free_gpus -= gpus
        self._started[number] = (now, plan)
        insort(plan.running, (now + limit_s, demand.cpus, demand.booking_mib, number))
        plan.room_at.clear()
        self._nodes.start(number, demand, now, [plan.node])

    def _end(self, number: int, now: int) -> Played | None:
        (demand, limit_s, gpus, rerun_mib), (start, plan) = self._tasks[number], self._started.pop(number)
        self._free_gpus += gpus
        plan.running.remove((start + limit_s, demand.cpus, demand.booking_mib, number))
        plan.room_at.clear()
        if rerun_mib is None:
            return Played(start, now, demand.run_s, demand.cpus, number in self._reruns)
        self._tasks[number] = Task(demand._replace(booking_mib=rerun_mib, request_mib=rerun_mib), limit_s, gpus)
        self._reruns.add(number)
        insort(self._waiting, number)
        return None


def _in_whole_mib(task: Task) -> Task:
    demand = task.demand._replace(booking_mib=ceil(task.demand.booking_mib))
    return task._replace(demand=demand, rerun_mib=task.rerun_mib and ceil(task.rerun_mib))


def play(tasks: Sequence[Task], sizes: Sequence[Node], gpus: float = inf) -> Throughput:
    """Each task must fit on one of the nodes. Their GPUs are one pool."""
    return throughput_of(_Queue(tasks, sizes, gpus).play())
