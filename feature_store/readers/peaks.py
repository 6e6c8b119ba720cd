"""Peak memory per node, as the job's limit would see it, from the figures of its steps."""

from collections.abc import Sequence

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
        return _peak_on_node(steps, elapsed_s) or None
    shared = [step for step in steps if step.nodes > 1 or not step.node_list]
    on_node: dict[str, list[Step]] = {name: [] for name in node_names}
    for step in steps:
        if step.nodes == 1 and step.node_list:
            on_node[step.node_list].append(step)
    if len(shared) * len(on_node) > MAX_PAIRINGS:
        # Quick, and never too low.
        return _peak_on_node(shared, elapsed_s) + max(_peak_on_node(own, elapsed_s) for own in on_node.values()) or None
    return max(_peak_on_node(shared + own, elapsed_s) for own in on_node.values()) or None


def _peak_on_node(steps: Sequence[Step], elapsed_s: int) -> float:
    lifelong = 0.0
    numbered = []
    for step in steps:
        if step.name in LIFELONG_STEPS:
            lifelong += step.peak_mib
        else:
            numbered.append(step)
    if len(numbered) < 2:
        return lifelong + (numbered[0].peak_mib if numbered else 0)
    return lifelong + _most_at_once(numbered, elapsed_s)


def _most_at_once(steps: Sequence[Step], elapsed_s: int) -> float:
    # Within one second: earlier steps end, then instant steps come and go one by one, then later steps start.
    changes = []
    for index, step in enumerate(steps):
        if step.start_time is None:
            peaks = [step.peak_mib for step in steps]
            return max(peaks) if sum(step.elapsed_s - 1 for step in steps) <= elapsed_s else sum(peaks)
        if step.elapsed_s:
            changes += [
                (step.start_time, 2, 0, step.peak_mib),
                (step.start_time + step.elapsed_s, 0, 0, -step.peak_mib),
            ]
        else:
            changes += [
                (step.start_time, 1, 2 * index, step.peak_mib),
                (step.start_time, 1, 2 * index + 1, -step.peak_mib),
            ]
    held = most = 0.0
    for *_, change in sorted(changes):
        held += change
        most = max(most, held)
    return most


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
