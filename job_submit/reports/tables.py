"""The tables of a summary, as text cells that both the terminal and the page show."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
from msgspec import to_builtins

from feature_store.units import format_mib, format_seconds
from job_submit.config.settings import Settings
from job_submit.replay import ways
from job_submit.replay.tuning import BudgetPoint, Comparison
from job_submit.reports.headline import amount
from job_submit.reports.output import percent
from job_submit.reports.sbatch_lines import MARGIN, sbatch_lines
from job_submit.reports.summary import OURS, Summary
from job_submit.reports.waits import FEWEST

ROWS_SHOWN = 10

# By heading: a column of the frame, and its format or a function that writes it.
Columns = Mapping[str, tuple[str, str | Callable[[Any], str]]]
# For each kind of change: its name, and what becomes of a job that needs more.
_KINDS = {
    "memory_cap": ("memory cap", "is killed and rerun"),
    "memory_loan": ("memory loan", "borrows, and on a full node is paused until there is room"),
    "memory_raise": ("memory raise", "fails, as it would have"),
    "time_cap": ("time cap", "is extended"),
    "planned_time": ("planned time", "runs on, under its own limit"),
    "time_raise": ("time raise", "times out, as it would have"),
}


class Table(NamedTuple):
    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    note: str = ""


def _table(title: str, label: str, frame: pd.DataFrame, columns: Columns, missing: str = "", note: str = "") -> Table:
    """The frame's index is the first column, under `label`."""

    def cell(value: Any, style: str | Callable[[Any], str]) -> str:
        return missing if pd.isna(value) else style(value) if callable(style) else format(value, style)

    rows = [
        [str(name) or "(none)", *(cell(row[key], style) for key, style in columns.values())]
        for name, row in frame.iterrows()
    ]
    return Table(title, [label, *columns], rows, note)


def _frame(records: Mapping[Any, object]) -> pd.DataFrame:
    return pd.DataFrame.from_dict(to_builtins(records), orient="index")


def ways_table(summary: Summary) -> Table:
    title = "What each way of lowering a request would free"
    if not summary.ways:
        return Table(title)
    rows = [
        (
            name.replace("_", " "),
            "unknown" if way.frees is None else f"{amount(way.frees)} {way.unit}",
            percent(way.share_freed, 0),
            percent(way.share_killed, 2),
            percent(way.share_paused, 2),
            f"{way.jobs_now:,}",
            way.needs,
        )
        for name, way in summary.ways.items()
    ]
    note = (
        "Time is freed in the scheduler's plans. Loans and hard caps free the same memory, so they do not add up. "
        "A hard cap reruns every job that fails under it."
    )
    if (count := summary.ways[ways.TIME].estimated_from) is not None:
        note += (
            f" This is an estimate, from the forecasts for the latest {count:,} jobs."
            if count
            else " None of these jobs has a stored forecast to estimate from, but slurmfit replay needs none."
        )
    header = ("way", "would free", "of the waste", "jobs killed", "jobs paused", "jobs with it now", "needs")
    return Table(title, header, rows, note)


def harm_table(summary: Summary, settings: Settings) -> Table:
    rows: list[tuple[str, float | None, float | None]] = []
    note = ""
    if memory := summary.memory.get(OURS):
        if memory.unknown_jobs:
            note = (
                f"{memory.unknown_jobs:,} jobs that would have had less memory have no trustworthy peak. Whether they "
                "would have been killed or paused is unknown, so they count neither here nor in the savings."
            )
        rows += [
            (f"Jobs killed and rerun ({memory.killed_jobs:,})", memory.killed, settings.memory.max_killed),
            (f"Jobs paused ({memory.paused_jobs:,})", memory.paused, None),
            ("Core-hours lost to kills and pauses", memory.core_hours_lost, settings.memory.max_core_hours_lost),
        ]
    if time := summary.time.get(OURS):
        or_plan = " or outran their plan" if summary.changes["planned_time"]["jobs"] else ""
        rows.append((f"Jobs that needed an extension{or_plan}", time.extended, settings.time.max_extended))

    def verdict(share: float | None, most: float | None) -> str:
        return "" if share is None or most is None else "over" if share > most else "within"

    cells = [
        (name, percent(share, 2) or "unknown", percent(most, 2), verdict(share, most)) for name, share, most in rows
    ]
    return Table("Harm", ("", "share", "budget", ""), cells, note)


def victims_table(summary: Summary) -> Table:
    victims = _frame({each["user"]: each for each in summary.victims[:ROWS_SHOWN]})
    columns = {"jobs": ("killed_jobs", ","), "core-hours lost": ("core_hours_lost", ",.1f")}
    return _table("Whose jobs were killed", "user", victims, columns)


def changes_table(summary: Summary) -> Table:
    rows = [
        (_KINDS[kind][0], *(f"{count:,}" for count in counts.values()), _KINDS[kind][1])
        for kind, counts in summary.changes.items()
        if counts["jobs"]
    ]
    return Table("Changes", ("kind", "jobs", "needed more", "rerun", "a job that needs more"), rows)


def energy_table(summary: Summary) -> Table:
    title = "Energy saved against the control group"
    if not (energy := summary.energy):
        return Table(title)
    note = f"{energy.jobs_lowered:,} jobs were given a lower CPU frequency."
    if energy.jobs_in_shadow:
        note += f" {energy.jobs_in_shadow:,} in shadow mode would have been."
    if energy.expected_saving is not None:
        note += f" The predicted saving was {energy.expected_saving:.1%}."
    note += f" Of the measured submissions, {energy.lowered:,} compare with {energy.control:,} in the control group"
    if energy.saving is None:
        return Table(title, note=f"{note}; each side needs {FEWEST}.")
    rows = [
        ("Energy saved", f"{energy.saving:.1%}", f"{energy.saving_margin:.1%}"),
        ("Run time added", f"{energy.slowdown:.1%}", f"{energy.slowdown_margin:.1%}"),
    ]
    header = ("", "share", "give or take, at 95% confidence")
    return Table(title, header, rows, f"{note}, which puts the saving at {amount(energy.kwh_saved)} kWh.")


def waste_tables(summary: Summary) -> list[Table]:
    """Where the waste is, and whose."""
    of_usage: Columns = {
        "jobs": ("jobs", ",.0f"),
        "GiB-hours unused as asked": ("gib_hours_unused", amount),
        "saved": ("gib_hours_saved", amount),
        "left": ("gib_hours_left", amount),
        "idle core-hours": ("idle_core_hours", amount),
        "idle, where measured": ("idle_cpu_share", ".0%"),
    }
    of_gpus: Columns = {
        "GPU-hours": ("gpu_hours", amount),
        "idle GPU-hours": ("idle_gpu_hours", amount),
        "idle, where measured": ("idle_gpu_share", ".0%"),
        "mean peak memory of a GPU": ("mean_gpu_memory_mib", format_mib),
        "largest": ("max_gpu_memory_mib", format_mib),
    }
    usage, gpus = [], []
    for label, figures in (("account", summary.by_account), ("user", summary.by_user)):
        frame = _frame(figures).astype(float)
        worst = _worst(frame, "gib_hours_unused", "idle_core_hours")
        usage.append(_table(f"Unused memory and idle CPUs, by {label}", label, worst, of_usage, "unknown"))
        if len(worst := _worst(frame[frame.gpu_hours.notna()], "idle_gpu_hours", "gpu_hours")):
            gpus.append(_table(f"Idle GPUs, by {label}", label, worst, of_gpus, "unknown"))
    cost = summary.sampling
    return [
        _by_reason("Waste left, by reason", summary.by_reason, "GiB-hours", "gib_hours_left"),
        _by_reason("Time planned and not used, by reason", summary.by_time_reason, "core-hours", "core_hours_left"),
        *usage,
        *(
            gpus
            or [Table("Idle GPUs", note="Idle GPUs and GPU memory are unknown: accounting shows no job with a GPU.")]
        ),
        Table("What Slurm's sampling costs", note=f"{cost.finding} {cost.fix}" if cost.brief_runs else ""),
    ]


def _by_reason(title: str, figures: Mapping[str, object], unit: str, key: str) -> Table:
    columns: Columns = {
        "jobs": ("jobs", ","),
        unit: (key, amount),
        "share": ("share", ".0%"),
        "setting": ("setting", str),
        "what to do": ("advice", str),
    }
    return _table(title, "reason", _frame(figures).head(ROWS_SHOWN).fillna({"setting": "none"}), columns, "unknown")


def _worst(frame: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """The rows that are among the largest in any of the columns, in the order of the first."""
    ranks = frame[list(columns)].rank(method="first", ascending=False, na_option="bottom")
    return frame.loc[ranks[ranks.min(axis="columns") <= ROWS_SHOWN].sort_values(columns[0]).index]


def score_tables(scores: Summary | Comparison) -> list[Table]:
    memory = _frame(scores.memory)
    if scores.memory:
        memory["short_jobs_saved"] = memory.short_jobs_saved.map("{:.1%}".format).where(memory.short_jobs > 0, "")
    of_memory: dict[str, tuple[str, str]] = {
        "killed": ("killed", ".2%"),
        "paused": ("paused", ".2%"),
        "core-hours lost": ("core_hours_lost", ".1%"),
        "waste cut": ("waste_cut", ".1%"),
        "GiB-hours saved": ("gib_hours_saved", ",.0f"),
        "capped": ("capped", ".1%"),
        "raised": ("raised", ".1%"),
        "short jobs saved": ("short_jobs_saved", ""),
    }
    if any(score.unknown_jobs for score in scores.memory.values()):
        of_memory["jobs with unknown harm"] = ("unknown_jobs", ",.0f")
    of_time = {"extended": ("extended", ".1%"), "accuracy": ("accuracy", ".3f"), "capped": ("capped", ".1%")}
    of_queue = {
        "mean wait (min)": ("mean_wait_min", ",.1f"),
        "99th-percentile wait (h)": ("p99_wait_h", ",.1f"),
        "slowdown": ("slowdown", ",.1f"),
        "CPU utilisation": ("cpu_utilisation", ".1%"),
        "memory allocated": ("memory_allocated", ".1%"),
    }
    return [
        _table("Memory", "rule", memory, of_memory, "unknown"),
        _table("Time", "rule", _frame(scores.time), of_time),
        _table("Simulated queue", "rule", _frame(scores.queue), of_queue),
    ]


def budget_table(points: Sequence[BudgetPoint]) -> Table:
    sides = [_frame({f"{point.max_killed:g}": point.score_with(lend) for point in points}) for lend in (False, True)]
    columns: Columns = {
        "caps: killed": ("killed", ".2%"),
        "caps: core-hours lost": ("core_hours_lost", ".1%"),
        "caps: waste cut": ("waste_cut", ".1%"),
        "loans: paused": ("paused_lent", ".2%"),
        "loans: core-hours lost": ("core_hours_lost_lent", ".1%"),
        "loans: waste cut": ("waste_cut_lent", ".1%"),
    }
    note = f"Hard caps need {ways.NEEDS[ways.HARD_CAP]}. Loans need {ways.NEEDS[ways.LOAN]}."
    both = sides[0].join(sides[1].add_suffix("_lent"))
    return _table("Savings against harm", "max_killed", both, columns, "unknown", note)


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
        "mean wait for the first run": ("wait_s", format_seconds),
        "failed": ("failed", ".1%"),
        "median memory used": ("memory", ".1%"),
        "median time used": ("time", ".1%"),
    }
    note = "" if figures else "These jobs include no enforced job, or no control group."
    return _table("Changed jobs against the control group", "", pd.DataFrame(figures).T, columns, note=note)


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
