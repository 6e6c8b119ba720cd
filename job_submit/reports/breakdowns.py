"""Sums over a table of jobs: by user or account, by reason, and by kind of change. None is unknown."""

from typing import Any

import pandas as pd

from feature_store.resource import MEMORY, TIME, Resource
from feature_store.slurm.limits import SiteLimits, frees_no_memory
from feature_store.units import HOUR
from job_submit.policy.reasons import Reason
from job_submit.reports.next_steps import IN_SHADOW, RESTORED, WHOLE_NODES, next_step
from job_submit.reports.reach import Reach, reach_of

Breakdown = dict[str, dict[str, Any]]


def _records(frame: pd.DataFrame) -> Breakdown:
    rows = frame.astype(object).where(frame.notna(), None).to_dict("index")
    return {str(name): {str(key): value for key, value in row.items()} for name, row in rows.items()}


def usage_by(jobs: pd.DataFrame, column: str) -> Breakdown:
    """The largest waster first. An idle share covers only the jobs for which accounting has the figure."""
    groups = jobs[column].astype("category")

    def total(values: "pd.Series[Any]") -> "pd.Series[Any]":
        return values.groupby(groups, observed=True).sum(min_count=1)

    def weighted_mean(values: "pd.Series[Any]", weights: "pd.Series[Any]") -> "pd.Series[Any]":
        return total(values * weights) / total(weights.where(values.notna()))

    gpus = jobs.gpus.where(jobs.gpus > 0)
    gpu_hours, gpu_mib = gpus * jobs.elapsed_s / HOUR, jobs.gpu_memory_mib / gpus
    idle_cpu, idle_gpu = (1 - jobs.cpu_time_s / HOUR / jobs.core_hours).clip(lower=0), 1 - jobs.gpu_utilisation
    figures = {
        "jobs": groups.value_counts(),
        "killed_jobs": total(jobs.killed),
        "gib_hours_unused": total(jobs.waste_as_requested),
        "gib_hours_saved": total(jobs.waste_as_requested - jobs.waste),
        "gib_hours_left": total(jobs.waste),
        "core_hours": total(jobs.core_hours),
        "idle_core_hours": total(idle_cpu * jobs.core_hours),
        "idle_cpu_share": weighted_mean(idle_cpu, jobs.core_hours),
        "gpu_hours": total(gpu_hours),
        "idle_gpu_hours": total(idle_gpu * gpu_hours),
        "idle_gpu_share": weighted_mean(idle_gpu, gpu_hours),
        "mean_gpu_memory_mib": weighted_mean(gpu_mib, gpu_hours),
        "max_gpu_memory_mib": gpu_mib.groupby(groups, observed=True).max(),
    }
    return _records(pd.DataFrame(figures).sort_values("gib_hours_unused", ascending=False, kind="stable"))


def _memory_reasons(jobs: pd.DataFrame) -> "pd.Series[str]":
    reasons = jobs.reason.str.replace(r"^memory:| .*", "", regex=True)
    # What happened in the queue outranks what was decided at submission.
    reasons = reasons.mask(reasons.isin([Reason.CAPPED.value, Reason.LENT.value]), RESTORED)
    return reasons.mask(jobs.memory_capped, Reason.CAPPED.value).mask(jobs.lent, Reason.LENT.value)


def reach_among(jobs: pd.DataFrame) -> Reach:
    reasons = _memory_reasons(jobs).mask(jobs.memory_capped | jobs.memory_raised, "")
    reasons = reasons.mask(jobs.in_shadow & bool(jobs.changed.any()) & (reasons == ""), IN_SHADOW)
    asked = (jobs.requested_memory_mib / 1024 * jobs.nodes * jobs.elapsed_s / HOUR).groupby(reasons)
    return reach_of((reason or None, tasks, total) for reason, tasks, total in asked.agg(["size", "sum"]).itertuples())


def waste_by_reason(jobs: pd.DataFrame, limits: SiteLimits | None) -> Breakdown:
    """The memory that is still wasted, by the reason for each job's memory. The largest first."""
    reasons = _memory_reasons(jobs).mask(frees_no_memory(jobs, limits), WHOLE_NODES)
    return _ranked(jobs, jobs.waste, reasons, "gib_hours_left", MEMORY)


def unused_time_by_reason(jobs: pd.DataFrame) -> Breakdown:
    """The core-hours that the scheduler still plans for and jobs do not use, by the reason for each job's time."""
    unused = (jobs.given_s - jobs.elapsed_s).clip(lower=0) / HOUR * jobs.cpus
    return _ranked(jobs, unused, jobs.reason.str.replace(r"^.* time:", "", regex=True), "core_hours_left", TIME)


def _ranked(
    jobs: pd.DataFrame, values: "pd.Series[Any]", reasons: "pd.Series[Any]", name: str, resource: Resource
) -> Breakdown:
    grouped = values.groupby(reasons)
    figures = pd.DataFrame({"jobs": grouped.size(), name: grouped.sum(min_count=1)})
    figures["share"] = figures[name] / (values.sum() or 1)
    ranked = _records(figures.sort_values(name, ascending=False, kind="stable"))
    recent = set(reasons[jobs.submit_time >= jobs.submit_time.quantile(0.9)].unique())
    return {reason: row | next_step(reason, resource, reason in recent)._asdict() for reason, row in ranked.items()}


def changes_by_kind(jobs: pd.DataFrame) -> Breakdown:
    """For each kind of change: its jobs, those that needed more than slurmfit's figure, and those stopped for it."""
    memory_short = jobs.killed_at_mib.notna() | (jobs.peak_memory_mib > jobs.given_mib)
    # A run that died at its own request shows nothing about a raise that it never had.
    raise_short = (jobs.killed_at_mib > jobs.requested_memory_mib) | (jobs.peak_memory_mib > jobs.given_mib)
    never = pd.Series(False, jobs.index)
    kinds = {
        "memory_cap": (jobs.memory_capped & ~jobs.lent, memory_short, jobs.killed),
        "memory_loan": (jobs.lent, memory_short, jobs.killed),
        "memory_raise": (jobs.memory_raised, raise_short, never),
        "time_cap": (jobs.time_capped & ~jobs.planned, jobs.extended, jobs.rerun & ~jobs.killed),
        "planned_time": (jobs.time_capped & jobs.planned, jobs.extended, never),
        "time_raise": (jobs.given_s > jobs.time_limit_s, jobs.timed_out, never),
    }
    return {
        kind: {"jobs": int(among.sum()), "needed_more": int((among & more).sum()), "rerun": int((among & rerun).sum())}
        for kind, (among, more, rerun) in kinds.items()
    }
