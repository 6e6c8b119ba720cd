"""The tables of a summary, as text cells that both the terminal and the page show."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
from msgspec import to_builtins

from feature_store.units import format_mib, format_seconds
from job_submit.config.settings import Settings
from job_submit.replay.tuning import BudgetPoint, Comparison
from job_submit.reports.sbatch_lines import sbatch_lines
from job_submit.reports.summary import OURS, Summary

ROWS_SHOWN = 10
# Suggested requests leave this much room over the family's largest run.
MARGIN = 1.2

# By heading: a column of the frame, and its format or a function that writes it.
Columns = Mapping[str, tuple[str, str | Callable[[Any], str]]]
_MEMORY_COLUMNS: Columns = {
    "killed": ("killed", ".2%"),
    "core-hours lost": ("core_hours_lost", ".1%"),
    "waste cut": ("waste_cut", ".1%"),
}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def _table(title: str, label: str, frame: pd.DataFrame, columns: Columns, missing: str = "") -> Table:
    """The frame's index is the first column, under `label`."""

    def cell(value: Any, style: str | Callable[[Any], str]) -> str:
        return missing if pd.isna(value) else style(value) if callable(style) else format(value, style)

    rows = [[str(name), *(cell(row[key], style) for key, style in columns.values())] for name, row in frame.iterrows()]
    return Table(title, [label, *columns], rows)


def _frame(records: Mapping[Any, object]) -> pd.DataFrame:
    return pd.DataFrame.from_dict(to_builtins(records), orient="index")


def harm_table(summary: Summary, settings: Settings) -> Table:
    rows = []
    if memory := summary.memory.get(OURS):
        rows += [
            (f"Jobs killed and rerun ({memory.killed_jobs:,})", memory.killed, settings.memory.max_killed),
            ("Core-hours lost to those kills", memory.core_hours_lost, settings.memory.max_core_hours_lost),
        ]
    if time := summary.time.get(OURS):
        rows.append(("Jobs that needed an extension", time.extended, settings.time.max_extended))
    cells = [(name, f"{share:.2%}", f"{most:.2%}", "over" if share > most else "within") for name, share, most in rows]
    return Table("Harm", ("", "share", "budget", ""), cells)


def victims_table(summary: Summary) -> Table:
    victims = _frame({each["user"]: each for each in summary.victims[:ROWS_SHOWN]})
    columns = {"jobs": ("killed_jobs", ","), "core-hours lost": ("core_hours_lost", ",.1f")}
    return _table("Whose jobs were killed", "user", victims, columns)


def score_tables(scores: Summary | Comparison) -> list[Table]:
    memory = _frame(scores.memory)
    if scores.memory:
        memory["short_jobs_saved"] = memory.short_jobs_saved.where(memory.short_jobs > 0)
    of_memory = {
        **_MEMORY_COLUMNS,
        "GiB-hours saved": ("gib_hours_saved", ",.0f"),
        "capped": ("capped", ".1%"),
        "raised": ("raised", ".1%"),
        "short jobs saved": ("short_jobs_saved", ".1%"),
    }
    of_time = {"extended": ("extended", ".1%"), "accuracy": ("accuracy", ".3f"), "capped": ("capped", ".1%")}
    of_queue = {
        "mean wait (min)": ("mean_wait_min", ",.1f"),
        "99th-percentile wait (h)": ("p99_wait_h", ",.1f"),
        "slowdown": ("slowdown", ",.1f"),
        "CPU utilisation": ("cpu_utilisation", ".1%"),
        "memory allocated": ("memory_allocated", ".1%"),
    }
    return [
        _table("Memory", "rule", memory, of_memory),
        _table("Time", "rule", _frame(scores.time), of_time),
        _table("Simulated queue", "rule", _frame(scores.queue), of_queue),
    ]


def budget_table(points: Sequence[BudgetPoint]) -> Table:
    scores = _frame({f"{point.max_killed:g}": point.score for point in points})
    return _table("Savings against kills", "max_killed", scores, _MEMORY_COLUMNS)


def reasons_table(summary: Summary) -> Table:
    rows = [(reason, f"{count:,}") for reason, count in list(summary.reasons.items())[:ROWS_SHOWN]]
    return Table("Commonest reasons", ("reason", "jobs"), rows)


def control_table(jobs: pd.DataFrame) -> Table:
    groups = {"changed": jobs.changed, "control group": jobs.in_control_group}
    figures = {
        name: {
            "jobs": int(among.sum()),
            "wait_s": (jobs.start_time - jobs.submit_time)[among].clip(lower=0).mean(),
            "failed": jobs.failed[among].mean(),
            "memory": (jobs.peak_memory_mib / jobs.given_mib)[among].median(),
            "time": (jobs.elapsed_s / jobs.given_s)[among].clip(upper=1).median(),
        }
        for name, among in groups.items()
        if jobs.changed.any() and jobs.in_control_group.any()
    }
    columns: Columns = {
        "jobs": ("jobs", ",.0f"),
        "mean wait": ("wait_s", format_seconds),
        "failed": ("failed", ".1%"),
        "median memory used": ("memory", ".1%"),
        "median time used": ("time", ".1%"),
    }
    return _table("Changed jobs against the control group", "", pd.DataFrame(figures).T, columns)


def wasters_table(jobs: pd.DataFrame) -> Table:
    rows = []
    for family, waste in jobs.waste_as_requested.dropna().groupby(jobs.family).sum().nlargest(ROWS_SHOWN).items():
        runs = jobs[jobs.measured & (jobs.family == family)]
        last = runs.iloc[runs.submit_time.argmax()].fillna(0)
        asked = f"{format_mib(last.requested_memory_mib)}, {format_seconds(last.time_limit_s or None) or 'no limit'}"
        peak_mib = runs.killed_at_mib.fillna(runs.peak_memory_mib.where(runs.peak_trusted, 0)).max()
        lines = sbatch_lines(MARGIN * peak_mib, MARGIN * runs.elapsed_s.max())
        rows.append((last.user, last["name"], f"{len(runs):,}", f"{waste:,.0f}", asked, "\n".join(lines)))
    return Table("Largest wasters", ("user", "latest job", "runs", "GiB-hours unused", "asks for", "should use"), rows)
