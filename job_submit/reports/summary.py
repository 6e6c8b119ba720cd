"""The figures of a report or a replay. An Overview is what --json prints."""

from collections import Counter
from typing import Any

import pandas as pd
from msgspec import Struct

from feature_store.readers.accounting import DEFAULT_SAMPLE_INTERVAL_S
from feature_store.slurm.limits import SiteLimits
from job_submit.config.settings import Settings
from job_submit.replay.bottleneck import Bottleneck
from job_submit.replay.scores import MemoryScore, TimeScore, memory_score, time_score
from job_submit.replay.simulator import QueueScore
from job_submit.replay.ways import Gains, Way, ways_of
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
from job_submit.reports.waits import Waits, against_control_group
from job_submit.reports.work_done import WorkDone

OURS = "slurmfit"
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
