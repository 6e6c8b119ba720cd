"""Peak memory per node, as the job's limit would see it, from the figures of its steps."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import attrgetter

from msgspec import Struct

from feature_store.readers.node_lists import node_names

# These last as long as the job, whatever their rows say.
LIFELONG_STEPS = frozenset({"batch", "extern", "interactive"})
# A run shorter than this many sampling intervals was measured at its start and hardly again.
SAMPLES_NEEDED = 1.5
# Of a step with a node. Past this, steps on several nodes are taken to be on any.
MAX_PAIRINGS = 10**6
# Where steps' nodes are unknown, the peak is trusted if the least that it can be is this share of the most.
CLOSE_ENOUGH = 0.9


class Step(Struct, gc=False):
    name: str
    start_time: int | None
    elapsed_s: int
    nodes: int
    tasks: int | None
    node_list: str
    largest_task_mib: float | None
    all_tasks_mib: float | None
    out_of_memory: bool
    # Each is the sum of its tasks' highest readings. One busy GPU is 100.
    gpu_percent: float | None = None
    gpu_memory_mib: float | None = None
    # As in Run.
    frequency_mhz: int | None = None

    @property
    def peak_mib(self) -> float:
        """The most that the step can have held on one node."""
        largest, total = self.largest_task_mib or 0, self.all_tasks_mib or 0
        if not total:
            return largest * -(-(self.tasks or 1) // self.nodes)
        if self.nodes == 1 or not largest or not self.tasks:
            return max(total, largest)
        return max(largest, min(total, largest * -(-self.tasks // self.nodes)))


class Placement(Struct, gc=False):
    """Which of a job's nodes its steps ran on."""

    everywhere: Sequence[Step]
    # Of the others, those whose nodes are known, by node.
    on_node: dict[str, list[Step]] = {}
    unknown: list[Step] = []


def place_steps(steps: Sequence[Step], nodes: int) -> Placement:
    if nodes == 1:
        return Placement(steps)
    everywhere = [step for step in steps if step.nodes >= nodes]
    others = [step for step in steps if step.nodes < nodes]
    is_quick = sum(step.nodes for step in others) <= MAX_PAIRINGS
    on_node, unknown = defaultdict(list), []
    for step in others:
        names = node_names(step.node_list, step.nodes) if is_quick or step.nodes == 1 else None
        for name in names or ():
            on_node[name].append(step)
        if not names:
            unknown.append(step)
    return Placement(everywhere, on_node, unknown)


def job_peak_mib(placed: Placement, elapsed_s: int) -> float | None:
    """The most that one node can have held. None, never zero, where nothing was measured."""
    return _fullest_node_mib([*placed.everywhere, *placed.unknown], placed, elapsed_s) or None


def _fullest_node_mib(shared: Sequence[Step], placed: Placement, elapsed_s: int) -> float:
    if not placed.on_node:
        return peak_together(shared, elapsed_s)
    # Most nodes ran the same steps.
    distinct = {tuple(map(id, own)): own for own in placed.on_node.values()}.values()
    if len(shared) * len(distinct) > MAX_PAIRINGS:
        # Quick, and never too low.
        return peak_together(shared, elapsed_s) + max(peak_together(own, elapsed_s) for own in distinct)
    return max(peak_together([*shared, *own], elapsed_s) for own in distinct)


def peak_together(
    steps: Sequence[Step], elapsed_s: int, peak_of: Callable[[Step], float] = attrgetter("peak_mib")
) -> float:
    """The largest sum of the peaks of steps that ran at the same time."""
    lifelong = 0.0
    numbered = []
    for step in steps:
        if step.name in LIFELONG_STEPS:
            lifelong += peak_of(step)
        else:
            numbered.append((step, peak_of(step)))
    if len(numbered) < 2:
        return lifelong + (numbered[0][1] if numbered else 0)
    return lifelong + _most_at_once(numbered, elapsed_s)


def _most_at_once(steps: Sequence[tuple[Step, float]], elapsed_s: int) -> float:
    # Within one second: earlier steps end, then instant steps come and go one by one, then later steps start.
    changes = []
    for index, (step, peak) in enumerate(steps):
        if step.start_time is None:
            peaks = [peak for _, peak in steps]
            return max(peaks) if sum(step.elapsed_s - 1 for step, _ in steps) <= elapsed_s else sum(peaks)
        if step.elapsed_s:
            changes += [(step.start_time, 2, 0, peak), (step.start_time + step.elapsed_s, 0, 0, -peak)]
        else:
            changes += [(step.start_time, 1, 2 * index, peak), (step.start_time, 1, 2 * index + 1, -peak)]
    return max(accumulate(change for *_, change in sorted(changes)))


def is_trustworthy(
    steps: Sequence[Step], placed: Placement, nodes: int, cpus: int, elapsed_s: int, sample_interval_s: int
) -> bool:
    long_enough = SAMPLES_NEEDED * sample_interval_s
    if elapsed_s < long_enough or not measured_every_node(placed, nodes, elapsed_s, long_enough):
        return False
    numbered = [step for step in steps if step.name not in LIFELONG_STEPS]
    if not numbered:
        return True
    if cpus > 1 and any(step.tasks is None and step.all_tasks_mib is None for step in numbered):
        return False
    if any(step.elapsed_s >= long_enough and not step.peak_mib for step in numbered):
        return False
    briefly_s = sum(step.elapsed_s for step in numbered if step.elapsed_s < long_enough)
    return briefly_s <= elapsed_s / 2 and not _rests_on_unknown_nodes(placed, elapsed_s)


def measured_every_node(placed: Placement, nodes: int, elapsed_s: int, long_enough_s: float) -> bool:
    """Whether steps that were sampled were on each for half of the run. Work that ssh starts is in none of them."""
    if nodes == 1:
        # Without a count of nodes, a job seems to have one.
        return len({step.node_list for step in placed.everywhere if step.node_list}) < 2

    def measured_s(steps: Sequence[Step]) -> int:
        # The extern step is on every node, but in the usual case holds none of the work.
        return sum(step.elapsed_s for step in steps if step.name != "extern" and step.elapsed_s >= long_enough_s)

    lacking_s = elapsed_s / 2 - measured_s(placed.everywhere)
    return lacking_s <= 0 or sum(measured_s(own) >= lacking_s for own in placed.on_node.values()) >= nodes


def _rests_on_unknown_nodes(placed: Placement, elapsed_s: int) -> bool:
    """Whether much of the peak comes from adding steps that may have been on different nodes."""
    if not placed.unknown:
        return False
    largest = max(placed.unknown, key=attrgetter("peak_mib"))
    least_mib = max(
        peak_together([*placed.everywhere, largest], elapsed_s), _fullest_node_mib(placed.everywhere, placed, elapsed_s)
    )
    return least_mib < CLOSE_ENOUGH * (job_peak_mib(placed, elapsed_s) or 0)
