"""Plots as inline SVG. No user's text goes into one, so their markup is safe to embed."""

import io
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from feature_store.units import HOUR, format_mib, format_seconds
from job_submit.config.settings import Settings
from job_submit.replay.scores import MemoryScore
from job_submit.replay.tuning import BudgetPoint
from job_submit.reports.explanation import Explanation

BLUE, GREY, RED = "#1f6fb2", "#9aa3ab", "#c0392b"
POINTS = 300
SIZE_INCHES = (4.3, 2.6)
# Users draw their own pages, and their matplotlibrc may ask for LaTeX or for fonts that a PDF does not have.
matplotlib.rcdefaults()
matplotlib.rcParams.update({"svg.hashsalt": "slurmfit", "svg.fonttype": "none", "date.converter": "concise"})
matplotlib.rc("font", size=9)
matplotlib.rc("axes", titlelocation="left", titlesize=10)
matplotlib.rc("axes.spines", top=False, right=False)
matplotlib.rc("legend", frameon=False)


def _percent(share: float, _: object) -> str:
    return f"{100 * share:.3g}%"


def new_axes(title: str, **labels: Any) -> Axes:
    """Each plot is a figure of its own, so that a narrow screen can put them under one another."""
    axes = Figure(figsize=SIZE_INCHES, layout="constrained").subplots()
    axes.set(title=title, **labels)
    axes.yaxis.set_major_formatter(_percent)
    return axes


def svg_of(axes: Axes, legend_below: bool = False) -> Markup:
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure
    if legend_below:
        figure.legend(loc="outside lower center", ncols=4, fontsize=7.5, handlelength=1.4, columnspacing=1)
    elif axes.get_legend_handles_labels()[0]:
        axes.legend()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def request_errors(jobs: pd.DataFrame) -> Iterator[Markup]:
    # Slurm is up to a minute late in ending a job, which is not time that the owner had.
    needed_s = jobs.elapsed_s.clip(upper=np.fmax(jobs.time_limit_s, jobs.given_s.where(jobs.changed)))
    for title, used, asked, given in (
        ("Memory used", jobs.peak_memory_mib, jobs.requested_memory_mib, jobs.given_mib),
        ("Time used", needed_s.where(jobs.timed_out, jobs.elapsed_s), jobs.time_limit_s, jobs.given_s),
    ):
        known = used.notna() & (asked > 0)
        if known.any():
            axes = new_axes(title, ylabel="share of jobs")
            shares = [(used / limit)[known] for limit in (asked, given.fillna(asked))]
            tenths = [np.where(each > 1.02, 10.5, np.minimum(each * 10, 9.5)) for each in shares]
            labels = ["of the request", "of slurmfit's limit"]
            axes.hist(tenths, range(12), density=True, color=[GREY, BLUE], label=labels)
            axes.set_xticks([0, 2, 4, 6, 8, 10.5], ["0", "20%", "40%", "60%", "80%", "over"])
            yield svg_of(axes)


def _so_far(jobs: pd.DataFrame, values: "pd.Series[Any]") -> "pd.Series[Any]":
    """The running sum by the time that jobs ended, at a few hundred times."""
    sums = values.groupby(jobs.end_time).sum().cumsum()
    shown = sums.iloc[np.unique(np.linspace(0, len(sums) - 1, POINTS).astype(int))]
    return shown.set_axis([datetime.fromtimestamp(time) for time in shown.index])


def _over_time(title: str, values: "pd.Series[Any]", budget: float | None = None) -> Markup:
    axes = new_axes(title)
    axes.plot(values, color=BLUE, marker="o" if len(values) < 3 else None)
    locator: Any = axes.xaxis.get_major_locator()
    locator.minticks, locator.maxticks = 3, dict.fromkeys(locator.maxticks, 7)
    if budget is None:
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:,g}" if abs(value) < 1000 else f"{value:,.0f}")
    else:
        axes.axhline(budget, color=RED, linestyle="--", linewidth=1, label="budget")
        axes.set_ylim(0, 1.3 * max(budget, values.iloc[len(values) // 10 :].max(), 1e-4))
    return svg_of(axes)


def harm_over_time(jobs: pd.DataFrame, settings: Settings) -> Iterator[Markup]:
    outran = "Jobs past their time cap or plan" if jobs.planned.any() else "Jobs extended"
    judged = jobs.measured & ~jobs.harm_unknown
    for title, harmed, weights, budget in (
        ("Jobs killed", jobs.killed & judged, judged, settings.memory.max_killed),
        (
            "Core-hours lost",
            judged * jobs.core_hours_lost,
            judged * jobs.core_hours,
            settings.memory.max_core_hours_lost,
        ),
        (outran, jobs.extended, pd.Series(1, jobs.index), settings.time.max_extended),
    ):
        if weights.any():
            shares = _so_far(jobs, harmed) / _so_far(jobs, weights)
            yield _over_time(f"{title}, so far", shares.fillna(0), budget)


def savings_over_time(jobs: pd.DataFrame) -> Iterator[Markup]:
    planned_s = jobs.elapsed_s.clip(upper=jobs.time_limit_s).clip(lower=jobs.given_s.fillna(jobs.time_limit_s))
    released = (jobs.time_limit_s - planned_s) * jobs.cpus / HOUR
    if jobs.measured.any():
        yield _over_time("Memory saved, GiB-hours", _so_far(jobs, jobs.waste_as_requested - jobs.waste))
    yield _over_time("Taken out of the scheduler's plans, core-hours", _so_far(jobs, released))


def risk_calibration(jobs: pd.DataFrame) -> Iterator[Markup]:
    capped = jobs.loc[jobs.measured & jobs.memory_capped & ~jobs.harm_unknown, ["kill_chance", "outgrew_cap"]].dropna()
    if len(capped):
        groups = np.array_split(capped.sort_values("kill_chance", kind="stable").to_numpy(float), min(5, len(capped)))
        axes = new_axes("Share that needed more than a lowered limit", xlabel="jobs, from the safest to the riskiest")
        places = np.arange(len(groups))
        axes.bar(places - 0.2, [group[:, 0].mean() for group in groups], 0.4, color=GREY, label="predicted")
        axes.bar(places + 0.2, [group[:, 1].mean() for group in groups], 0.4, color=BLUE, label="actual")
        axes.set_xticks(places, [f"{int(group[:, 1].sum()):,} of\n{len(group):,}" for group in groups])
        yield svg_of(axes)


def budget_curve(points: Sequence[BudgetPoint], chosen: BudgetPoint) -> Iterator[Markup]:
    def place(score: MemoryScore) -> tuple[float, float]:
        return score.core_hours_lost or 0, score.waste_cut

    axes = new_axes("A point for each budget", xlabel="core-hours lost to kills or pauses", ylabel="waste cut")
    for lend, colour, label in ((False, GREY, "hard caps"), (True, BLUE, "lending")):
        places = [place(point.score_with(lend)) for point in points]
        axes.plot(*zip(*places, strict=True), "o-", color=colour, label=label)
    axes.plot(*place(chosen.score), "o", color=RED, label=f"max_killed = {chosen.max_killed:g}")
    axes.xaxis.set_major_formatter(_percent)
    axes.margins(0.08, 0.2)
    yield svg_of(axes)


def forecast_curves(story: Explanation) -> Iterator[Markup]:
    for title, part, ticks in (
        ("Chance of needing more memory than", story.memory, FuncFormatter(lambda mib, _: format_mib(mib))),
        ("Chance of running longer than", story.time_limit, FuncFormatter(lambda time, _: format_seconds(time))),
    ):
        if not part.ladder:
            continue
        axes = new_axes(title, ylim=(0, 1))
        axes.semilogx(*zip(*part.ladder, strict=True), ".-", color=BLUE)
        marks = (("asked", part.asked, GREY, "-"), ("limit", part.given, RED, "--"), ("used", part.used, "black", ":"))
        for label, value, colour, style in marks:
            if value:
                axes.axvline(value, color=colour, linestyle=style, label=label)
        axes.set_xticks(np.geomspace(*axes.get_xlim(), 9)[1::2])
        axes.xaxis.set(major_formatter=ticks, minor_formatter=NullFormatter())
        yield svg_of(axes)
