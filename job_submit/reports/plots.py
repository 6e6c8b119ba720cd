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
from job_submit.replay.occupancy import BusyCpus
from job_submit.replay.scores import MemoryScore
from job_submit.replay.tuning import BudgetPoint
from job_submit.reports.explanation import Explanation

BLUE, GREY, RED = "#1f6fb2", "#9aa3ab", "#c0392b"
SIZE_INCHES, WIDE_INCHES = (4.3, 2.6), (8.8, 3.2)
# Users draw their own pages, and their matplotlibrc may ask for LaTeX or for fonts that a PDF does not have.
matplotlib.rcdefaults()
matplotlib.rcParams.update({"svg.hashsalt": "slurmfit", "svg.fonttype": "none", "date.converter": "concise"})
matplotlib.rc("font", size=9)
matplotlib.rc("axes", titlelocation="left", titlesize=10)
matplotlib.rc("axes.spines", top=False, right=False)
matplotlib.rc("legend", frameon=False)


def _percent(share: float, _: object) -> str:
    return f"{100 * share:.3g}%"


def new_axes(title: str, inches: tuple[float, float] = SIZE_INCHES, **labels: Any) -> Axes:
    """Each plot is a figure of its own, so that a narrow screen can put them under one another."""
    axes = Figure(figsize=inches, layout="constrained").subplots()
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


def busy_cpus(busy: BusyCpus, is_simulated: bool = False) -> Iterator[Markup]:
    axes = new_axes("", WIDE_INCHES, ylim=(0, 1.03), xlabel="hours since the same jobs were all queued" * is_simulated)
    seconds = np.linspace(busy.start, busy.end, 2 * len(busy.without) + 1)[1::2]
    times: Any = seconds / HOUR if is_simulated else list(map(datetime.fromtimestamp, seconds))
    gained = np.maximum(busy.without, busy.with_slurmfit)
    axes.fill_between(times, busy.without, gained, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(times, busy.with_slurmfit, color=BLUE, label="with slurmfit", zorder=3)
    axes.plot(times, busy.without, color=GREY, label="without")
    axes.margins(x=0)
    yield svg_of(axes, legend_below=True)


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
