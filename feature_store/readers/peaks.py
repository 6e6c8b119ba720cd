"""Peak memory per node, as the job's limit would see it, from the figures of its steps."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import attrgetter

from msgspec import Struct

# These last as long as the job, whatever their rows say.
LIFELONG_STEPS = frozenset({"batch", "extern", "interactive"})
# A run shorter than this many sampling intervals was measured at its start and hardly again.
SAMPLES_NEEDED = 1.5
# Of a step on several nodes with one node's own steps.
MAX_PAIRINGS = 10**6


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


def job_peak_mib(steps: Sequence[Step], elapsed_s: int) -> float | None:
    """None, never zero, where nothing was measured."""
    node_names = {step.node_list for step in steps if step.nodes == 1 and step.node_list}
    if len(node_names) < 2:
        return peak_together(steps, elapsed_s) or None
    shared = [step for step in steps if step.nodes > 1 or not step.node_list]
    on_node: dict[str, list[Step]] = {name: [] for name in node_names}
    for step in steps:
        if step.nodes == 1 and step.node_list:
            on_node[step.node_list].append(step)
    if len(shared) * len(on_node) > MAX_PAIRINGS:
        # Quick, and never too low.
        return peak_together(shared, elapsed_s) + max(peak_together(own, elapsed_s) for own in on_node.values()) or None
    return max(peak_together(shared + own, elapsed_s) for own in on_node.values()) or None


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


def is_trustworthy(steps: Sequence[Step], nodes: int, cpus: int, elapsed_s: int, sample_interval_s: int) -> bool:
    long_enough = SAMPLES_NEEDED * sample_interval_s
    if elapsed_s < long_enough:
        return False
    numbered = [step for step in steps if step.name not in LIFELONG_STEPS]
    if not numbered:
        # The batch step measures the first node only.
        return nodes == 1
    if cpus > 1 and any(step.tasks is None and step.all_tasks_mib is None for step in numbered):
        return False
    if any(step.elapsed_s >= long_enough and not step.peak_mib for step in numbered):
        return False
    return sum(step.elapsed_s for step in numbered if step.elapsed_s < long_enough) <= elapsed_s / 2
