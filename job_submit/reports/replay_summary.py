"""The figures of a replay: those of a report, with a simulated queue and the simple rules beside them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import call
from typing import Any

from msgspec.structs import replace

from feature_store.slurm.limits import Bounds, NodeKind, Partition, SiteLimits
from feature_store.slurm.nodes import Node
from job_submit.config.settings import Replay, Settings
from job_submit.replay.bottleneck import bottleneck_of
from job_submit.replay.busy_periods import AS_REQUESTED
from job_submit.replay.scores import Fitted, MemoryScore, PackedJobs, TimeScore, job_table, memory_score, time_score
from job_submit.replay.simple_rules import SIMPLE_RULES, limits_under
from job_submit.replay.simulator import simulate, simulated_cluster
from job_submit.replay.ways import Gains
from job_submit.replay.workers import ALONE, Advance, Workers
from job_submit.reports.summary import OURS, Overview, summarise
from job_submit.reports.waits import in_simulation

CAVEAT = (
    "A replay assumes that every node can lend, and that Slurm has time_min_as_soft_limit. Where a node's size "
    "is not given, it lends as if that were 256G, or the largest request so far if that is more. "
    "Accounting does not show scripts, --no-requeue, --exclusive, reservations or which jobs were "
    "interactive. Live, those jobs and the control group are left alone, and ingest lags by minutes, so savings "
    "will be lower. No job here counts as having --requeue."
)


def limits_of(nodes: Mapping[str, Node]) -> SiteLimits:
    """For a replay, which knows only the kinds of node in each partition."""
    counts = Counter((name, node.memory_mib, node.cpus) for node in nodes.values() for name in node.partitions)
    kinds: defaultdict[str, list[NodeKind]] = defaultdict(list)
    for (name, mib, cpus), count in counts.items():
        kinds[name].append(NodeKind(mib, cpus, 1, count))
    return SiteLimits("", 0, {name: Partition(Bounds(), tuple(each)) for name, each in kinds.items()})


def summarise_replay(
    cluster: str,
    ours: Sequence[Fitted],
    settings: Settings,
    logged_cpus: int | None,
    gains: Gains | None = None,
    nodes: Mapping[str, Node] | None = None,
    workers: Workers = ALONE,
) -> Overview:
    ours, nodes = PackedJobs.of(ours), nodes or {}
    jobs = job_table(ours)
    site = _with_sizes_of(nodes, settings.replay, set(jobs.partition.unique()))
    size = simulated_cluster(jobs, site, logged_cpus)
    rules = {name: rule for name, rule in SIMPLE_RULES.items() if rule.sets_time or jobs.measured.any()}
    # Millions of jobs take gigabytes, so there is one table at a time, and none while the workers run.
    del jobs
    as_requested = PackedJobs.as_requested(ours.runs)
    # The queues take longest, so they come first.
    tasks: list[Callable[[Advance], Any]] = [partial(simulate, each, size) for each in (ours, as_requested)]
    tasks += [partial(limits_under, rule, ours.runs, settings) for rule in rules.values()]
    our_queue, their_queue, *limits = workers.map(
        "Playing the queue and other rules", len(tasks) * len(ours), call, tasks
    )
    played = {name: PackedJobs(ours.runs, each) for name, each in zip(rules, limits, strict=True)}
    theirs = {name: _scores(each) for name, each in ({AS_REQUESTED: as_requested} | played).items()}
    jobs = job_table(ours)

    waits = in_simulation(our_queue, their_queue, int((jobs.cpus <= size.cpus).sum()))
    waits = replace(waits, size_guessed=not (site.cpus or logged_cpus) or (size.memory_mib > 0 and not site.memory))
    summary = summarise(cluster, jobs, settings, limits_of(nodes), gains, waits)
    summary.caveat = CAVEAT
    summary.queue = {name: score for name, score in ((OURS, our_queue), (AS_REQUESTED, their_queue)) if score}
    # Its tasks take seconds, so they are not worth a wait in Slurm's queue for each partition.
    here = ALONE if workers.on_slurm else workers
    summary.bottleneck = bottleneck_of(jobs, gains.bookings if gains else {}, nodes, settings.replay, here)
    summary.stranded_core_hours = summary.bottleneck.stranded_core_hours if summary.bottleneck else None
    for name, (memory, time) in theirs.items():
        if memory:
            summary.memory[name] = memory
        if time and (name == AS_REQUESTED or rules[name].sets_time):
            summary.time[name] = time
    return summary


def _with_sizes_of(nodes: Mapping[str, Node], site: Replay, partitions: set[str]) -> Replay:
    """Where the settings give no size, that of the nodes in these partitions."""
    if not (used := [node for node in nodes.values() if partitions.intersection(node.partitions)]):
        return site
    cpus, mib = sum(node.cpus for node in used), sum(node.memory_mib for node in used)
    return replace(site, cpus=site.cpus or cpus, memory=site.memory or mib)


def _scores(jobs: PackedJobs) -> tuple[MemoryScore | None, TimeScore | None]:
    return memory_score(table := job_table(jobs)), time_score(table)
