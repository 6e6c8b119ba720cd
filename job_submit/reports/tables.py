"""The tables of a summary, as text cells that both the terminal and the page show."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from feature_store.units import format_mib, format_seconds
from job_submit.config.settings import Settings
from job_submit.policy.reasons import Reason
from job_submit.replay.scores import Fitted, MemoryScore, TimeScore
from job_submit.replay.simulator import QueueScore
from job_submit.replay.summary import OURS, Summary
from job_submit.replay.tuning import BudgetPoint
from job_submit.reports.output import percent
from job_submit.reports.sbatch_lines import sbatch_lines

ROWS_SHOWN = 10
# Suggested requests leave this much room over the family's largest run.
MARGIN = 1.2


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def harm_table(summary: Summary, settings: Settings) -> Table:
    rows = []
    if memory := summary.memory.get(OURS):
        rows += [
            (f"Jobs killed and rerun ({memory.killed_jobs:,})", memory.killed, settings.memory.max_killed),
            ("Core-hours lost to those kills", memory.core_hours_lost, settings.memory.max_core_hours_lost),
        ]
    if time := summary.time.get(OURS):
        rows.append(("Jobs that needed an extension", time.extended, settings.time.max_extended))
    cells = [
        (name, percent(share, 2), percent(budget, 2), "over" if share > budget else "within")
        for name, share, budget in rows
    ]
    return Table("Harm", ("", "share", "budget", ""), cells)


def victims_table(summary: Summary) -> Table:
    rows = [
        (each.user, f"{each.killed_jobs:,}", f"{each.core_hours_lost:,.1f}") for each in summary.victims[:ROWS_SHOWN]
    ]
    return Table("Whose jobs were killed", ("user", "jobs", "core-hours lost"), rows)


def score_tables(
    memory: dict[str, MemoryScore], time: dict[str, TimeScore], queue: dict[str, QueueScore]
) -> list[Table]:
    return [
        Table(
            "Memory",
            (
                "rule",
                "killed",
                "core-hours lost",
                "waste cut",
                "GiB-hours saved",
                "capped",
                "raised",
                "short jobs saved",
            ),
            [
                (
                    name,
                    percent(score.killed, 2),
                    *map(percent, (score.core_hours_lost, score.waste_cut)),
                    f"{score.gib_hours_saved:,.0f}",
                    *map(percent, (score.capped, score.raised, score.short_jobs_saved if score.short_jobs else None)),
                )
                for name, score in memory.items()
            ],
        ),
        Table(
            "Time",
            ("rule", "extended", "accuracy", "capped"),
            [
                (name, percent(score.extended), f"{score.accuracy:.3f}", percent(score.capped))
                for name, score in time.items()
            ],
        ),
        Table(
            "Simulated queue",
            ("rule", "mean wait (min)", "99th-percentile wait (h)", "slowdown", "CPU utilisation", "memory allocated"),
            [
                (
                    name,
                    *(f"{value:,.1f}" for value in (score.mean_wait_min, score.p99_wait_h, score.slowdown)),
                    *map(percent, (score.cpu_utilisation, score.memory_allocated)),
                )
                for name, score in queue.items()
            ],
        ),
    ]


def budget_table(points: Sequence[BudgetPoint]) -> Table:
    rows = [
        (
            f"{point.max_killed:g}",
            percent(point.score.killed, 2),
            *map(percent, (point.score.core_hours_lost, point.score.waste_cut)),
        )
        for point in points
    ]
    return Table("Savings against kills", ("max_killed", "killed", "core-hours lost", "waste cut"), rows)


def reasons_table(summary: Summary) -> Table:
    rows = [(reason, f"{count:,}") for reason, count in list(summary.reasons.items())[:ROWS_SHOWN]]
    return Table("Commonest reasons", ("reason", "jobs"), rows)


def control_table(jobs: Sequence[Fitted]) -> Table:
    changed = [job for job in jobs if job.run.applied_memory_mib or job.run.applied_time_limit_s]
    control = [job for job in jobs if job.reason == Reason.CONTROL]
    rows = []
    for name, group in (("changed", changed), ("control group", control)) if changed and control else ():
        memory = [
            job.run.peak_memory_mib / job.memory_mib for job in group if job.run.peak_memory_mib and job.memory_mib
        ]
        time = [min(1, job.run.elapsed_s / job.time_limit_s) for job in group if job.time_limit_s]
        rows.append(
            (
                name,
                f"{len(group):,}",
                format_seconds(fmean(max(0, job.run.start_time - job.run.submit_time) for job in group)),
                percent(fmean(job.run.failed for job in group)),
                *(percent(median(shares) if shares else None) for shares in (memory, time)),
            )
        )
    header = ("", "jobs", "mean wait", "failed", "median memory used", "median time used")
    return Table("Changed jobs against the control group", header, rows)


def wasters_table(jobs: Sequence[Fitted]) -> Table:
    families: defaultdict[int, list[Fitted]] = defaultdict(list)
    for job in jobs:
        if job.measured:
            families[job.run.family].append(job)
    waste = {family: sum(job.waste_as_requested for job in group) for family, group in families.items()}
    rows = []
    for family in sorted(waste, key=waste.__getitem__, reverse=True)[:ROWS_SHOWN]:
        runs = [job.run for job in families[family]]
        last = runs[-1]
        asked = f"{format_mib(last.requested_memory_mib)}, {format_seconds(last.time_limit_s) or 'no limit'}"
        peak_mib = max((run.memory_needed_mib or 0) for run in runs)
        lines = sbatch_lines(MARGIN * peak_mib or None, MARGIN * max(run.elapsed_s for run in runs))
        rows.append((last.user, last.name, f"{len(runs):,}", f"{waste[family]:,.0f}", asked, "\n".join(lines)))
    return Table("Largest wasters", ("user", "latest job", "runs", "GiB-hours unused", "asks for", "should use"), rows)
