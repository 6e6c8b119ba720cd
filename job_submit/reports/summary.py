"""The figures of a report or a replay. A Summary is what --json prints."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd
from msgspec import Struct

from job_submit.config.settings import Settings
from job_submit.replay import simple_rules
from job_submit.replay.scores import Fitted, MemoryScore, TimeScore, job_table, memory_score, time_score
from job_submit.replay.simulator import QueueScore, simulate, simulated_cluster

OURS, AS_REQUESTED = "slurmfit", "as_requested"
CAVEAT = (
    "Accounting does not show scripts, --no-requeue, --exclusive, reservations or which jobs were "
    "interactive. Live, those jobs and the control group are left alone, and ingest lags by minutes, so savings "
    "will be lower."
)


class Summary(Struct, kw_only=True):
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


def summarise(cluster: str, jobs: pd.DataFrame) -> Summary:
    """Without simple rules or a simulation."""
    memory, time, shadow = memory_score(jobs), time_score(jobs), jobs.in_shadow.sum()
    killed = (
        jobs[jobs.killed].groupby("user").agg(killed_jobs=("killed", "size"), core_hours_lost=("core_hours", "sum"))
    )
    reasons: Counter[str] = Counter()
    for reason, count in jobs.reason.value_counts().items():
        reasons.update(dict.fromkeys(str(reason).split(), int(count)))
    return Summary(
        cluster=cluster,
        jobs=len(jobs),
        victims=killed.sort_values("killed_jobs", ascending=False, kind="stable").reset_index().to_dict("records"),
        memory={OURS: memory} if memory else {},
        time={OURS: time} if time else {},
        reasons=dict(reasons.most_common()),
        caveat=f"{shadow:,} of these jobs were decided in shadow mode, and count as if enforced." if shadow else "",
    )


def summarise_replay(cluster: str, ours: Sequence[Fitted], settings: Settings, logged_cpus: int | None) -> Summary:
    runs, jobs = [job.run for job in ours], job_table(ours)
    summary, requested = summarise(cluster, jobs), simple_rules.as_requested(runs)
    for name, rule in {AS_REQUESTED: None, **simple_rules.SIMPLE_RULES}.items():
        theirs = job_table(simple_rules.play(rule, runs, settings) if rule else requested)
        if memory := memory_score(theirs):
            summary.memory[name] = memory
        if (rule is None or rule.sets_time) and (time := time_score(theirs)):
            summary.time[name] = time
    size, sides = simulated_cluster(jobs, settings.replay, logged_cpus), {OURS: ours, AS_REQUESTED: requested}
    summary.queue = {name: score for name, side in sides.items() if (score := simulate(side, size))}
    summary.caveat = CAVEAT
    return summary
