"""A run's series over time, each against what the job had of that resource."""

from collections.abc import Iterator

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from feature_store.node_report import Series
from feature_store.units import DAY, HOUR, MINUTE
from job_submit.reports.findings import HIGH_PRESSURE
from job_submit.reports.job_report import RunReport
from job_submit.reports.job_tables import LABELS
from job_submit.reports.plots import BLUE, GREY, RED, new_axes, svg_of
from job_submit.reports.timeline import Curve

GREEN = "#5a9a68"
PLOTS = {
    "Memory": (Series.MEMORY, Series.CACHE),
    "CPUs": (Series.CPUS,),
    "GPUs": (Series.GPUS,),
    "GPU memory": (Series.GPU_MEMORY,),
    "Input and output": (Series.READ, Series.WRITE),
    "Memory pressure": (Series.PRESSURE,),
    "Power": (Series.POWER,),
    "Instructions and cycles": (Series.INSTRUCTIONS, Series.CYCLES),
}
# Without these, a trifle would fill its plot.
_LEAST_TOPS = {Series.PRESSURE: HIGH_PRESSURE, Series.READ: 1}
_TIME_UNITS = (("days", DAY), ("hours", HOUR), ("minutes", MINUTE))


def _limits(run: RunReport, series: Series) -> list[tuple[str, float, str, str]]:
    """The label, the value, the colour and the style of each line."""
    show = LABELS[series].show
    if series == Series.MEMORY:
        marks = [("requested", run.requested_memory_mib, GREY, "-"), ("booked", run.booked_memory_mib, RED, "--")]
    else:
        # Accounting does not say how they were spread over the nodes.
        allocated = {Series.CPUS: run.cpus, Series.GPUS: run.gpus}.get(series, 0) / run.nodes
        marks = [("allocated" if run.nodes == 1 else "mean allocation", allocated, RED, "--")]
    return [(f"{label} {show(value)}", value, colour, style) for label, value, colour, style in marks if value]


def _draw(axes: Axes, curve: Curve, step: float, colour: str, label: str) -> None:
    # Each point is drawn from its start to its end, so that one between two gaps still shows.
    times = np.arange(len(curve.highest) + 1).repeat(2)[1:-1] * step
    highest, average, lowest = (
        np.array(each, float).repeat(2) for each in (curve.highest, curve.average, curve.lowest)
    )
    # The first series goes on top.
    axes.plot(times, highest, color=colour, linewidth=1.3, label=label, zorder=3 + (colour == BLUE))
    if len(lowest):
        axes.fill_between(times, lowest, highest, color=colour, alpha=0.15, linewidth=0)
        axes.plot(times, average, ":", color=colour, linewidth=1)


def timeline_plots(run: RunReport) -> Iterator[Markup]:
    if not (timeline := run.timeline):
        return
    for title, together in PLOTS.items():
        curves = {series: timeline.series[series] for series in together if series in timeline.series}
        if not curves:
            continue
        span_s = timeline.step_s * max(len(curve.highest) for curve in curves.values())
        unit, unit_s = next((each for each in _TIME_UNITS if span_s >= 3 * each[1]), ("seconds", 1))
        axes = new_axes(title, xlabel=f"{unit} from the start", xlim=(0, span_s / unit_s))
        for series, curve in curves.items():
            _draw(axes, curve, timeline.step_s / unit_s, (BLUE, GREEN)[together.index(series)], LABELS[series].name)
        limits, show = _limits(run, together[0]), LABELS[together[0]].show
        for label, value, colour, style in limits:
            axes.axhline(value, color=colour, linestyle=style, linewidth=1.2, label=label)
        heights = [*(curve.peak for curve in curves.values()), *(value for _, value, *_ in limits)]
        top = 1.08 * max(*heights, _LEAST_TOPS.get(together[0], 0)) or 1
        # Ticks fall on whole GiB.
        scale = 1024 if together[0].endswith("_mib") and top > 4096 else 1
        ticks = [scale * tick for tick in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, top / scale)]
        axes.set_yticks(ticks, [show(tick) for tick in ticks])
        axes.set_ylim(-0.02 * top, top)
        yield svg_of(axes, legend_below=True)
