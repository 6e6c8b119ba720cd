"""Plots as inline SVG. No user's text goes into one, so their markup is safe to embed."""

import io
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from feature_store.units import format_mib, format_seconds
from job_submit.config.settings import Settings
from job_submit.replay.scores import Fitted
from job_submit.replay.tuning import BudgetPoint
from job_submit.reports.explanation import Explanation

BLUE, GREY, RED = "#1f6fb2", "#9aa3ab", "#c0392b"
POINTS = 300
_STYLE: dict[Any, Any] = {
    "svg.hashsalt": "slurmfit",
    "svg.fonttype": "none",
    "font.size": 9,
    "font.family": "sans-serif",
}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left", "legend.frameon": False}


def _svg(*panels: Callable[[Axes], object]) -> Markup:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8.6, 2.7), layout="constrained")
        for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
            panel(axes)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _percent() -> FuncFormatter:
    return FuncFormatter(lambda share, _: f"{100 * share:.3g}%")


def request_errors(jobs: Sequence[Fitted]) -> Markup:
    def panel(title: str, pairs: list[tuple[float, float]]) -> Callable[[Axes], None]:
        def draw(axes: Axes) -> None:
            axes.set_title(title)
            if not pairs:
                axes.text(0.5, 0.5, "not measured", ha="center", color=GREY)
                return axes.set_axis_off()
            for offset, shares, colour, label in zip(
                (-0.2, 0.2), np.array(pairs).T, (GREY, BLUE), ("of the request", "of slurmfit's limit"), strict=True
            ):
                bins = np.where(shares > 1.02, 10, np.minimum(shares * 10, 9)).astype(int)
                axes.bar(
                    np.arange(11) + 0.5 + offset,
                    np.bincount(bins, minlength=11) / len(shares),
                    0.4,
                    color=colour,
                    label=label,
                )
            axes.set_xticks([0, 2, 4, 6, 8, 10.5], ["0", "20%", "40%", "60%", "80%", "over"])
            axes.yaxis.set_major_formatter(_percent())
            axes.set_ylabel("share of jobs")
            axes.legend()

        return draw

    memory = [
        (peak / asked, peak / (job.memory_mib or asked))
        for job in jobs
        if (peak := job.run.peak_memory_mib) and (asked := job.run.requested_memory_mib)
    ]
    time = [
        (job.run.time_needed_s / limit, job.run.time_needed_s / (job.time_limit_s or limit))
        for job in jobs
        if (limit := job.run.time_limit_s)
    ]
    return _svg(panel("Memory used", memory), panel("Time used", time))


def _over_time(jobs: Sequence[Fitted], title: str, values: Any, budget: float | None = None) -> Callable[[Axes], None]:
    def draw(axes: Axes) -> None:
        shown = np.unique(np.linspace(0, len(jobs) - 1, POINTS).astype(int))
        dates: Any = [datetime.fromtimestamp(jobs[index].run.end_time) for index in shown]
        axes.plot(dates, values[shown], color=BLUE, marker="o" if len(shown) < 3 else None)
        axes.set_title(title)
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=6))  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        if budget is None:
            axes.yaxis.set_major_formatter(
                FuncFormatter(lambda value, _: f"{value:,g}" if abs(value) < 1000 else f"{value:,.0f}")
            )
            return
        axes.axhline(budget, color=RED, linestyle="--", linewidth=1, label="budget")
        axes.yaxis.set_major_formatter(_percent())
        axes.set_ylim(0, 1.3 * max(budget, float(values[len(values) // 10 :].max()), 1e-4))
        axes.legend(loc="upper right")

    return draw


def _by_end(jobs: Sequence[Fitted]) -> list[Fitted]:
    return sorted(jobs, key=lambda job: job.run.end_time)


def _running_share(parts: list[Any], wholes: list[Any]) -> Any:
    return np.cumsum(parts) / np.maximum(1, np.cumsum(wholes))


def harm_over_time(jobs: Sequence[Fitted], settings: Settings) -> Markup:
    jobs, panels = _by_end(jobs), []
    if measured := [job for job in jobs if job.measured]:
        killed = _running_share([job.killed for job in measured], [1] * len(measured))
        lost = _running_share(
            [job.killed * job.core_seconds for job in measured], [job.core_seconds for job in measured]
        )
        panels.append(_over_time(measured, "Jobs killed, so far", killed, settings.memory.max_killed))
        panels.append(_over_time(measured, "Core-hours lost, so far", lost, settings.memory.max_core_hours_lost))
    extended = _running_share([job.extended for job in jobs], [1] * len(jobs))
    return _svg(*panels, _over_time(jobs, "Jobs extended, so far", extended, settings.time.max_extended))


def savings_over_time(jobs: Sequence[Fitted]) -> Markup:
    jobs = _by_end(jobs)
    memory = np.cumsum([job.waste_as_requested - job.waste if job.measured else 0 for job in jobs])
    released_s = [
        job.run.cpus * (asked - max(job.time_limit_s or asked, min(asked, job.run.elapsed_s)))
        if (asked := job.run.time_limit_s)
        else 0
        for job in jobs
    ]
    return _svg(
        _over_time(jobs, "Memory saved, GiB-hours", memory),
        _over_time(jobs, "Taken out of the scheduler's plans, core-hours", np.cumsum(released_s) / 3600),
    )


def risk_calibration(jobs: Sequence[Fitted]) -> Markup | None:
    capped = sorted((job for job in jobs if job.measured and job.memory_capped), key=lambda job: job.kill_chance)
    if not capped:
        return None

    def draw(axes: Axes) -> None:
        groups = np.array_split(np.array([(job.kill_chance, job.killed) for job in capped]), min(5, len(capped)))
        places = np.arange(len(groups))
        axes.bar(places - 0.2, [group[:, 0].mean() for group in groups], 0.4, color=GREY, label="predicted")
        axes.bar(places + 0.2, [group[:, 1].mean() for group in groups], 0.4, color=BLUE, label="actual")
        axes.set_xticks(places, [f"{int(group[:, 1].sum()):,} of {len(group):,}" for group in groups])
        axes.set(
            title="Share killed, of jobs with a memory cap", xlabel="groups of jobs, from the safest to the riskiest"
        )
        axes.yaxis.set_major_formatter(_percent())
        axes.legend()

    return _svg(draw)


def budget_curve(points: Sequence[BudgetPoint], chosen: BudgetPoint) -> Markup:
    def draw(axes: Axes) -> None:
        axes.plot(
            [point.score.killed for point in points], [point.score.waste_cut for point in points], "o-", color=BLUE
        )
        axes.plot(chosen.score.killed, chosen.score.waste_cut, "o", color=RED, label="chosen")
        for point in points:
            place = (point.score.killed, point.score.waste_cut)
            axes.annotate(f"{point.max_killed:g}", place, xytext=(5, -11), textcoords="offset points")
        axes.set(title="Savings against kills, for each max_killed", xlabel="jobs killed", ylabel="waste cut")
        axes.xaxis.set_major_formatter(_percent())
        axes.yaxis.set_major_formatter(_percent())
        axes.margins(0.08, 0.2)
        axes.legend(loc="lower right")

    return _svg(draw)


def forecast_curves(story: Explanation) -> Markup | None:
    def panel(title: str, part: Any, show: Callable[[float], str]) -> Callable[[Axes], None]:
        def draw(axes: Axes) -> None:
            axes.semilogx(*zip(*part.ladder, strict=True), ".-", color=BLUE)
            for label, value, colour, style in (
                ("asked", part.asked, GREY, "-"),
                ("limit", part.given, RED, "--"),
                ("used", part.used, "black", ":"),
            ):
                if value:
                    axes.axvline(value, color=colour, linestyle=style, label=label)
            axes.set(title=title, ylim=(0, 1))
            axes.set_xticks(np.geomspace(*axes.get_xlim(), 9)[1::2])
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: show(value)))
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.yaxis.set_major_formatter(_percent())
            axes.legend()

        return draw

    parts = (
        ("Chance of needing more memory than", story.memory, format_mib),
        ("Chance of running longer than", story.time_limit, format_seconds),
    )
    panels = [panel(*part) for part in parts if part[1].ladder]
    return _svg(*panels) if panels else None
