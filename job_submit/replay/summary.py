"""A replay's figures, beside the simple rules'."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from job_submit.config.settings import Settings
from job_submit.replay import simple_rules
from job_submit.replay.scores import Fitted, MemoryScore, TimeScore, Victim, memory_score, time_score, victims
from job_submit.replay.simulator import Cluster, QueueScore, most_in_use, simulate

OURS, AS_REQUESTED = "slurmfit", "as_requested"
CAVEAT = (
    "Accounting does not show scripts, --no-requeue, --exclusive, reservations or which jobs were "
    "interactive. Live, those jobs and the control group are left alone, and ingest lags by minutes, so savings "
    "will be lower."
)


class Summary(Struct, frozen=True):
    cluster: str
    jobs: int
    victims: list[Victim]
    # Each by the name of the rule that set the limits.
    memory: dict[str, MemoryScore]
    time: dict[str, TimeScore]
    queue: dict[str, QueueScore]
    reasons: dict[str, int]
    caveat: str = ""


def summarise(cluster: str, ours: Sequence[Fitted]) -> Summary:
    """Without simple rules or a simulation."""
    memory, time = memory_score(ours), time_score(ours)
    reasons = Counter(word for job in ours for word in job.reason.split())
    return Summary(
        cluster,
        len(ours),
        victims(ours),
        {OURS: memory} if memory else {},
        {OURS: time} if time else {},
        {},
        dict(reasons.most_common()),
    )


def summarise_replay(cluster: str, ours: Sequence[Fitted], settings: Settings, logged_cpus: int | None) -> Summary:
    runs, summary = [job.run for job in ours], summarise(cluster, ours)
    requested = simple_rules.as_requested(runs)
    for name, rule in {AS_REQUESTED: None, **simple_rules.SIMPLE_RULES}.items():
        jobs = simple_rules.play(rule, runs, settings) if rule else requested
        if memory := memory_score(jobs):
            summary.memory[name] = memory
        if (rule is None or rule.sets_time) and (time := time_score(jobs)):
            summary.time[name] = time
    size = simulated_cluster(ours, settings, logged_cpus)
    queue = {name: score for name, jobs in ((OURS, ours), (AS_REQUESTED, requested)) if (score := simulate(jobs, size))}
    return Summary(cluster, len(ours), summary.victims, summary.memory, summary.time, queue, summary.reasons, CAVEAT)


def simulated_cluster(jobs: Sequence[Fitted], settings: Settings, logged_cpus: int | None) -> Cluster:
    runs = [job.run for job in jobs]
    memory_mib = settings.replay.memory or 0
    if not memory_mib and any(job.measured for job in jobs):
        memory_mib = most_in_use(runs, lambda run: (run.requested_memory_mib or 0) * run.nodes)
    cpus = settings.replay.cpus or logged_cpus or most_in_use(runs, lambda run: run.cpus)
    return Cluster(cpus, memory_mib, settings.replay.nodes and min(settings.replay.nodes, cpus))
