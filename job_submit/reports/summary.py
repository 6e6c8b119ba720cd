"""The figures of a report or a replay. An Overview is what --json prints."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from feature_store.readers.accounting import DEFAULT_SAMPLE_INTERVAL_S
from feature_store.slurm.limits import Bounds, NodeKind, Partition, SiteLimits
from feature_store.slurm.nodes import Node
from job_submit.config.settings import Settings
from job_submit.replay.bottleneck import Bottleneck, bottleneck_of
from job_submit.replay.busy_periods import AS_REQUESTED
from job_submit.replay.scores import Fitted, MemoryScore, PackedJobs, TimeScore, job_table, memory_score, time_score
from job_submit.replay.simple_rules import SIMPLE_RULES, limits_under
from job_submit.replay.simulator import Cluster, QueueScore, simulate, simulated_cluster
from job_submit.replay.ways import Gains, Way, ways_of
from job_submit.replay.workers import ALONE, Advance, Workers
from job_submit.reports.breakdowns import (
    Breakdown,
    changes_by_kind,
    reach_among,
    unused_time_by_reason,
    usage_by,
    waste_by_reason,
)
from job_submit.reports.energy import EnergySaved, energy_saved
from job_submit.reports.headline import Headline, headline_of
from job_submit.reports.reach import Reach
from job_submit.reports.sampling import SamplingCost, sampling_cost
from job_submit.reports.waits import Waits, against_control_group, in_simulation
from job_submit.reports.work_done import WorkDone

OURS = "slurmfit"
CAVEAT = (
    "A replay assumes that every node can lend, and that Slurm has time_min_as_soft_limit. Where a node's size "
    "is not given, it lends as if that were 256G, or the largest request so far if that is more. "
    "Accounting does not show scripts, --no-requeue, --exclusive, reservations or which jobs were "
    "interactive. Live, those jobs and the control group are left alone, and ingest lags by minutes, so savings "
    "will be lower. No job here counts as having --requeue."
)
SHADOW_CAVEAT = (
    "{:,} of these jobs were decided in shadow mode, and count as if enforced in the tables. Their pauses come from a "
    "model of the nodes."
)


class Overview(Struct, kw_only=True):
    cluster: str
    jobs: int
    # The user, killed_jobs and core_hours_lost of each user whose jobs were killed.
    victims: list[dict[Any, Any]]
    # Each by the name of the rule that set the limits.
    memory: dict[str, MemoryScore]
    time: dict[str, TimeScore]
    queue: dict[str, QueueScore] = {}
    reasons: dict[str, int]
    caveat: str
    headline: Headline
    # These three are only for a whole cluster.
    extra_core_hours: float | None = None
    stranded_core_hours: float | None = None
    work: WorkDone | None = None
    reach: Reach
    # Empty in a job's report.
    ways: dict[str, Way] = {}
    changes: Breakdown
    by_reason: Breakdown
    by_time_reason: Breakdown
    by_account: Breakdown
    by_user: Breakdown
    sampling: SamplingCost
    energy: EnergySaved | None = None
    # Only in a replay.
    bottleneck: Bottleneck | None = None


def node_size_mib(settings: Settings, limits: SiteLimits | None) -> float | None:
    return float((limits and limits.commonest_node_mib) or settings.replay.node_mib or 0) or None


def limits_of(nodes: Mapping[str, Node]) -> SiteLimits:
    """For a replay, which knows only the kinds of node in each partition."""
    counts = Counter((name, node.memory_mib, node.cpus) for node in nodes.values() for name in node.partitions)
    kinds: defaultdict[str, list[NodeKind]] = defaultdict(list)
    for (name, mib, cpus), count in counts.items():
        kinds[name].append(NodeKind(mib, cpus, 1, count))
    return SiteLimits("", 0, {name: Partition(Bounds(), tuple(each)) for name, each in kinds.items()})


def since_switched_on(jobs: pd.DataFrame) -> pd.DataFrame:
    """The jobs from the first that was decided in enforce mode. While none was changed, shadow mode counts too."""
    decided = jobs.enforced | (jobs.in_shadow & (not jobs.changed.any()))
    return jobs[jobs.submit_time >= jobs.submit_time[decided].min()] if decided.any() else jobs


def summarise(
    cluster: str,
    all_jobs: pd.DataFrame,
    settings: Settings,
    limits: SiteLimits | None,
    gains: Gains | None = None,
    simulated: Waits | None = None,
    work: WorkDone | None = None,
) -> Overview:
    """Without simple rules or a queue. `simulated` is given for a replay."""
    jobs = since_switched_on(all_jobs)
    earlier = all_jobs.in_shadow & (all_jobs.submit_time < jobs.submit_time.min())
    earlier_gib_hours = float((all_jobs.waste_as_requested - all_jobs.waste)[earlier].sum())
    waits = simulated or against_control_group(jobs)
    memory, time, shadow = memory_score(jobs), time_score(jobs), jobs.in_shadow.sum()
    killed = jobs.core_hours[jobs.killed].groupby(jobs.user).agg(["size", "sum"])
    killed.columns = ["killed_jobs", "core_hours_lost"]
    reasons: Counter[str] = Counter()
    for reason, count in jobs.reason.value_counts().items():
        reasons.update(dict.fromkeys(str(reason).split(), int(count)))
    interval_s = settings.ingest.sample_interval or (limits and limits.sample_interval_s) or DEFAULT_SAMPLE_INTERVAL_S
    return Overview(
        cluster=cluster,
        jobs=len(all_jobs),
        victims=killed.sort_values("killed_jobs", ascending=False, kind="stable").reset_index().to_dict("records"),
        memory={OURS: memory} if memory else {},
        time={OURS: time} if time else {},
        reasons=dict(reasons.most_common()),
        caveat=SHADOW_CAVEAT.format(shadow) if shadow else "",
        headline=headline_of(jobs, waits, node_size_mib(settings, limits), bool(simulated), earlier_gib_hours),
        extra_core_hours=work.gained if work else None,
        stranded_core_hours=work.whole["stranded"] if work else None,
        work=work,
        reach=reach_among(jobs),
        ways=ways_of(gains, jobs) if gains else {},
        changes=changes_by_kind(jobs),
        by_reason=waste_by_reason(jobs, limits),
        by_time_reason=unused_time_by_reason(jobs),
        by_account=usage_by(all_jobs, "account"),
        by_user=usage_by(all_jobs, "user"),
        sampling=sampling_cost(
            jobs.elapsed_s, jobs.peak_trusted, jobs.requested_memory_mib * jobs.nodes, int(interval_s)
        ),
        energy=None if simulated else energy_saved(jobs),
    )


def summarise_replay(
    cluster: str,
    ours: Sequence[Fitted],
    settings: Settings,
    logged_cpus: int | None,
    gains: Gains | None = None,
    nodes: Mapping[str, Node] | None = None,
    workers: Workers = ALONE,
) -> Overview:
    ours = PackedJobs.of(ours)
    rules = {AS_REQUESTED: None, **SIMPLE_RULES}
    play = partial(limits_under, ours.runs, settings)
    limits = workers.map("Playing the other rules", len(rules) * len(ours), play, [*rules.values()])
    played = [PackedJobs(ours.runs, each) for each in limits]
    # Millions of jobs take gigabytes, so there is one table at a time.
    theirs = [_scores(each) for each in played]
    jobs = job_table(ours)
    site, partitions = settings.replay, set(jobs.partition.unique())
    if used := [node for node in (nodes or {}).values() if partitions.intersection(node.partitions)]:
        cpus, mib = sum(node.cpus for node in used), sum(node.memory_mib for node in used)
        site = replace(site, cpus=site.cpus or cpus, memory=site.memory or mib)
    size = simulated_cluster(jobs, site, logged_cpus)
    scores = workers.map("Playing the queue", 2 * len(ours), partial(_simulate, size), [ours, played[0]])
    queue = {name: score for name, score in zip((OURS, AS_REQUESTED), scores, strict=True) if score}
    waits = in_simulation(queue.get(OURS), queue.get(AS_REQUESTED), int((jobs.cpus <= size.cpus).sum()))
    waits = replace(waits, size_guessed=not (site.cpus or logged_cpus) or (size.memory_mib > 0 and not site.memory))
    summary = summarise(cluster, jobs, settings, limits_of(nodes or {}), gains, waits)
    summary.queue, summary.caveat = queue, CAVEAT
    # Its tasks take seconds, so they are not worth a wait in Slurm's queue for each partition.
    here = ALONE if workers.on_slurm else workers
    summary.bottleneck = bottleneck_of(jobs, gains.bookings if gains else {}, nodes or {}, settings.replay, here)
    summary.stranded_core_hours = summary.bottleneck.stranded_core_hours if summary.bottleneck else None
    for (name, rule), (memory, time) in zip(rules.items(), theirs, strict=True):
        if memory:
            summary.memory[name] = memory
        if time and (rule is None or rule.sets_time):
            summary.time[name] = time
    return summary


def _scores(jobs: PackedJobs) -> tuple[MemoryScore | None, TimeScore | None]:
    return memory_score(table := job_table(jobs)), time_score(table)


def _simulate(size: Cluster, jobs: PackedJobs, advance: Advance) -> QueueScore | None:
    return simulate(jobs, size, advance)
