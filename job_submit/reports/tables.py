"""The tables of a summary, as text cells that both the terminal and the page show."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
from msgspec import to_builtins

from feature_store.slurm.limits import SiteLimits, frees_no_memory
from feature_store.units import format_mib, format_seconds
from job_submit.config.settings import Settings
from job_submit.replay import ways
from job_submit.replay.tuning import BudgetPoint, Comparison
from job_submit.reports.breakdowns import Breakdown
from job_submit.reports.headline import Figure, amount, memory_freed
from job_submit.reports.next_steps import words_for
from job_submit.reports.sbatch_lines import MARGIN, rounded_memory_mib, sbatch_lines
from job_submit.reports.summary import OURS, Overview
from job_submit.reports.trial import FEWEST_PAIRS
from job_submit.reports.waits import FEWEST
from job_submit.reports.work_done import WorkDone

ROWS_SHOWN = 10
WASTERS = "Who wastes most"

# By heading: a column of the frame, and its format or a function that writes it.
Columns = Mapping[str, tuple[str, str | Callable[[Any], str]]]
_KINDS = {
    "memory_cap": "a hard memory cap",
    "memory_loan": "a memory loan",
    "memory_raise": "more memory",
    "time_cap": "a time cap",
    "planned_time": "a planned time",
    "time_raise": "more time",
}
_RULES = {
    "last_two": "mean of the user's last two jobs",
    "krr_14_day_max": "most in 14 days (KRR)",
    "vpa_decayed_p90": "90th percentile (VPA)",
}
_MEASURES = {
    "busy_cpus": "busy CPUs",
    "stranded_cpus": "stranded CPUs",
    "jobs_a_day": "jobs finished a day",
    "wait_min": "mean wait in minutes",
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


def _named(records: Mapping[str, object], names: Mapping[str, str]) -> pd.DataFrame:
    return _frame({names.get(key, key.replace("_", " ")): each for key, each in records.items()})


def details(summary: Overview, settings: Settings, opening: Sequence[Figure]) -> dict[str, list[Table]]:
    """Everything below the opening, by heading."""
    cost, verb = summary.sampling, "changed" if summary.headline.basis == "enforce" else "would change"
    freed = memory_freed(summary.headline)
    groups = {
        "Where the CPUs went": _work_tables(summary.work) if summary.work else [],
        "What was changed": [
            Table("Reach", note=summary.reach.words(verb)),
            Table(freed.label, note=f"{freed.value}. {freed.detail}" * (freed not in opening)),
            _changes_table(summary, settings),
            energy_table(summary),
        ],
        "What would free more": [
            _ways_table(summary),
            _by_reason("Memory still unused", summary.by_reason, "GiB-hours", "gib_hours_left"),
            _by_reason("Time still planned and not used", summary.by_time_reason, "core-hours", "core_hours_left"),
            Table("Runs too brief to measure", note=f"{cost.finding} {cost.fix}" * bool(cost.fix)),
        ],
        WASTERS: [*_usage_tables("user", summary.by_user), *_usage_tables("account", summary.by_account)],
        "Against simple rules": score_tables(summary) if summary.headline.basis == "replay" else [],
        "What these figures assume": [Table("Assumptions", note=summary.caveat)],
    }
    return {heading: list(map(without_lone_row, listed)) for heading, listed in groups.items()}


def without_lone_row(table: Table) -> Table:
    if len(table.rows) != 1:
        return table
    cells = "; ".join(f"{name}: {cell}" for name, cell in zip(table.header, table.rows[0], strict=True) if cell)
    return Table(table.title, note=f"{table.note} {cells[0].upper()}{cells[1:].removesuffix('.')}.".lstrip())


def _work_tables(work: WorkDone) -> list[Table]:
    names = {"busy": "busy", "in freed memory": "extra", "stranded": "stranded", "otherwise idle": "idle"}
    busy, stranded, idle = (amount(work.whole[key]) for key in ("busy", "stranded", "idle"))
    stranded = stranded.replace("unknown", "an unknown number")
    note = (
        f"CPUs were busy for {busy} core-hours. They were stranded, which is idle while jobs waited on nodes whose "
        f"memory was booked, for {stranded}, and otherwise idle for {idle}."
    )
    if work.nodes_guessed:
        note += f" The sizes of {work.nodes_guessed:,} nodes are guessed from the most that such nodes have held."
    if work.share_placed < 1:
        note += f" {1 - work.share_placed:.0%} of runs do not name their nodes, and count only as busy."
    columns = {name: (key, amount) for name, key in names.items()}
    several = _frame(work.by_partition if len(work.by_partition) > 1 else {})
    listed = [_table("Core-hours", "partition", several, columns, "unknown", note)]
    if trial := work.trial:
        note = (
            f"It has {trial.pairs:,} pairs of periods, and intervals take at least {FEWEST_PAIRS}. Each period lasts "
            f"{format_seconds(trial.period_s)}, of which the first {format_seconds(trial.settling_s)} is left out, "
            "while earlier jobs finish. The intervals hold together with 95% confidence."
        )
        rows = [
            (
                *(_MEASURES[name], amount(effect.left_alone), amount(effect.enforced)),
                " to ".join(map(amount, effect.interval or ())) or "too early to tell",
                "clear" if effect.is_clear else "not clear",
            )
            for name, effect in trial.effects.items()
        ]
        listed.append(Table("The trial", ("measure", "left alone", "enforced", "change", "verdict"), rows, note))
    return listed


def _changes_table(summary: Overview, settings: Settings) -> Table:
    sentences = [
        "Of the {jobs:,} jobs with {}, {needed_more:,} needed more and {rerun:,} were rerun.".format(
            _KINDS[kind], **row
        )
        for kind, row in summary.changes.items()
        if row["jobs"]
    ]
    if (time := summary.time.get(OURS)) and time.capped:
        budget = settings.time.budget(time_min_is_soft=bool(summary.changes["planned_time"]["jobs"]))
        sentences.append(f"In all, {time.extended:.1%} outran a lowered time, against a budget of {budget:.0%}.")
    if victims := ", ".join(f"{each['user']} ({each['killed_jobs']:,})" for each in summary.victims[:ROWS_SHOWN]):
        sentences.append(f"Caps killed the jobs of {victims}.")
    return Table("Changes", note=" ".join(sentences))


def energy_table(summary: Overview) -> Table:
    if not (energy := summary.energy):
        return Table("Energy")
    note = f"{energy.jobs_lowered:,} jobs were given a lower CPU frequency."
    if energy.jobs_in_shadow:
        note += f" {energy.jobs_in_shadow:,} in shadow mode would have been."
    if energy.expected_saving is not None:
        note += f" The predicted saving was {energy.expected_saving:.1%}."
    note += f" Of the measured submissions, {energy.lowered:,} compare with {energy.control:,} in the control group"
    if energy.saving is None:
        return Table("Energy", note=f"{note}; each side needs {FEWEST}.")
    return Table(
        "Energy",
        note=f"{note}. They saved {energy.saving:.1%} of energy, give or take {energy.saving_margin:.1%}, which makes "
        f"{amount(energy.kwh_saved)} kWh. They ran {energy.slowdown:.1%} longer, give or take "
        f"{energy.slowdown_margin:.1%}, at 95% confidence.",
    )


def _ways_table(summary: Overview) -> Table:
    note = "Loans and hard caps free the same memory, so they do not add up."
    if summary.ways and (count := summary.ways[ways.TIME].estimated_from):
        note += f" This is an estimate, from the forecasts for the latest {count:,} jobs."
    columns: Columns = {
        "share of its waste freed": ("share_freed", ".0%"),
        "jobs killed": ("share_killed", ".2%"),
        "jobs paused": ("share_paused", ".2%"),
        "jobs with it now": ("jobs_now", ","),
        "needs": ("needs", str),
    }
    known = {name: way for name, way in summary.ways.items() if way.frees is not None}
    return _table("Each way to lower a request", "way", _named(known, {}), columns, note=note * bool(known))


def _by_reason(title: str, figures: Breakdown, unit: str, key: str) -> Table:
    """The largest parts of the waste that something would free."""
    sentences = [
        f"{row['share']:.0%} of it, or {amount(row[key])} {unit}, has one reason: {words_for(reason)}. {row['advice']}"
        for reason, row in figures.items()
        if row["advice"] and (row["share"] or 0) >= 0.05
    ]
    return Table(title, note=" ".join(sentences))


def _usage_tables(label: str, figures: Breakdown) -> Iterator[Table]:
    of_usage: Columns = {
        "jobs": ("jobs", ",.0f"),
        "GiB-hours unused as asked": ("gib_hours_unused", amount),
        "still unused": ("gib_hours_left", amount),
        "idle core-hours": ("idle_core_hours", amount),
        "CPUs idle": ("idle_cpu_share", ".0%"),
    }
    of_gpus: Columns = {
        "idle GPU-hours": ("idle_gpu_hours", amount),
        "GPUs idle": ("idle_gpu_share", ".0%"),
        "mean peak memory of a GPU": ("mean_gpu_memory_mib", format_mib),
        "largest": ("max_gpu_memory_mib", format_mib),
    }
    # One account's figures are those of its users together.
    if len(frame := _frame(figures).astype(float)) > 1 or label == "user":
        worst = _worst(frame, "gib_hours_unused", "idle_core_hours")
        yield _table(f"Unused memory and idle CPUs, by {label}", label, worst, of_usage, "unknown")
        worst = _worst(frame[frame.gpu_hours.notna()], "idle_gpu_hours", "gpu_hours")
        yield _table(f"Idle GPUs, by {label}", label, worst, of_gpus, "unknown")


def _worst(frame: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """The rows that are among the largest in any of the columns, in the order of the first."""
    ranks = frame[list(columns)].rank(method="first", ascending=False, na_option="bottom")
    return frame.loc[ranks[ranks.min(axis="columns") <= ROWS_SHOWN].sort_values(columns[0]).index]


def score_tables(scores: Overview | Comparison) -> list[Table]:
    memory = _named(scores.memory, _RULES)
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
        _table("Time", "rule", _named(scores.time, _RULES), of_time),
        _table("Simulated queue", "rule", _named(scores.queue, _RULES), of_queue),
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


def wasters_table(jobs: pd.DataFrame, limits: SiteLimits | None) -> Table:
    """Counts only the memory that a smaller request would still free."""
    unused = jobs.waste_as_requested.mask(jobs.changed, jobs.waste.clip(upper=jobs.waste_as_requested))
    by_family = unused[~frees_no_memory(jobs, limits)].dropna().groupby(jobs.family).sum()
    rows = []
    for family, waste in by_family.nlargest(ROWS_SHOWN).items():
        runs = jobs[jobs.measured & (jobs.family == family)]
        last = runs.iloc[runs.submit_time.argmax()]
        peak_mib = runs.killed_at_mib.fillna(runs.peak_memory_mib.where(runs.peak_trusted, 0)).max()
        if 0 < rounded_memory_mib(MARGIN * peak_mib) < last.requested_memory_mib:
            figures = (f"{len(runs):,}", amount(waste), format_mib(last.requested_memory_mib))
            rows.append((last.user, last["name"], *figures, *sbatch_lines(MARGIN * peak_mib, None)))
    header = ("user", "latest job", "runs", "GiB-hours unused", "asks for", "should use")
    return without_lone_row(Table("Jobs that should ask for less", header, rows))
