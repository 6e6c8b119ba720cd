"""The words and tables of a job's report, which both the terminal and the page show."""

from collections.abc import Callable
from typing import NamedTuple

from feature_store.node_report import Series
from feature_store.units import HOUR, format_mib, format_seconds
from job_submit.reports.headline import Figure, amount
from job_submit.reports.job_report import JobReport, RunReport
from job_submit.reports.output import printable, say
from job_submit.reports.tables import Table
from job_submit.reports.text import print_tables, print_wrapped


class Label(NamedTuple):
    name: str
    show: Callable[[float], str]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def _size(mib: float) -> str:
    return format_mib(mib) if mib < 10 * 1024 else f"{_number(mib / 1024)}G"


def _billions(value: float) -> str:
    return f"{_number(value / 1e9)} G/s"


LABELS = {
    Series.MEMORY: Label("memory", _size),
    Series.CACHE: Label("page cache", _size),
    Series.CPUS: Label("busy CPUs", _number),
    Series.GPUS: Label("busy GPUs", _number),
    Series.GPU_MEMORY: Label("GPU memory", _size),
    Series.READ: Label("read", lambda rate: f"{_number(rate)} MiB/s"),
    Series.WRITE: Label("written", lambda rate: f"{_number(rate)} MiB/s"),
    Series.PRESSURE: Label("waiting for memory", lambda share: f"{_number(100 * share)}%"),
    Series.POWER: Label("power", lambda watts: f"{_number(watts)} W"),
    Series.INSTRUCTIONS: Label("instructions", _billions),
    Series.CYCLES: Label("cycles", _billions),
}


def lead(job: JobReport) -> str:
    done = " ".join(job.decision.summary) if job.decision else f"slurmfit has no decision on job {job.job_id}."
    text = f"{done} It is {printable(job.name)}, of {printable(job.user)}."
    if not job.runs:
        return f"{text} The store has no finished run of it yet."
    if job.parts > 1 and job.runs[0].picked_because:
        return (
            f"{text} Of the array's {job.parts:,} finished tasks, this report shows those that needed most. "
            f"For another, give its id, in the form -j {job.runs[0].job_id}."
        )
    if job.parts > 1:
        return f"{text} It has {job.parts} components."
    if job.run_count > 1:
        shown = f" This report shows the last {len(job.runs)}." if len(job.runs) < job.run_count else ""
        return f"{text} It had {job.run_count:,} runs, and the figures and findings are for the last.{shown}"
    return text


def job_figures(job: JobReport) -> list[Figure]:
    """The parts of an array or a heterogeneous job have no figures in common."""
    if job.parts != 1:
        return []
    run = job.runs[-1]
    of_memory = f"It asked for {format_mib(run.requested_memory_mib) or 'an unknown amount'}"
    of_memory += f", and Slurm booked {format_mib(run.booked_memory_mib)}." if run.booked_memory_mib else "."
    if run.peak_source:
        of_memory += f" The peak is {'the agent' if run.peak_source == 'agent' else 'accounting'}'s"
        of_memory += "." if run.peak_trusted else ", and may be less than the job needed."
    limit = f"It asked for {format_seconds(run.time_limit_s)}" if run.time_limit_s else "It had no known limit"
    on_nodes = f"on {run.nodes:,} node{'s' * (run.nodes > 1)}"
    figures = [
        Figure("Peak memory per node", format_mib(run.peak_memory_mib or None) or "unknown", of_memory),
        Figure("Run time", format_seconds(run.elapsed_s), f"{limit}, and ended {run.state}."),
        Figure("CPUs busy, on average", _cpus(run), f"It had {run.cpus:,}, {on_nodes}."),
    ]
    if run.gpus:
        figures.append(Figure("GPUs busy, on average", _gpus(run), f"It had {run.gpus:,}."))
    if run.energy_j:
        energy = f"{amount(wh)} Wh" if (wh := run.energy_j / HOUR) < 1000 else f"{amount(wh / 1000)} kWh"
        figures.append(Figure("Energy", energy, f"That is the total {on_nodes}."))
    return figures


def _cpus(run: RunReport) -> str:
    return "unknown" if run.mean_busy_cpus is None else f"{run.mean_busy_cpus:,.1f}"


def _gpus(run: RunReport) -> str:
    if run.mean_busy_gpus is not None:
        return f"{run.mean_busy_gpus:,.2f}"
    return "unknown" if run.most_busy_gpus is None else f"at most {run.most_busy_gpus:,.2f}"


def finding_points(job: JobReport) -> list[tuple[str, str]]:
    return [
        (each.title + (f", in {each.job_id}" if job.parts > 1 else ""), f"{each.text} {each.advice}")
        for each in job.findings
    ]


def findings_table(job: JobReport) -> Table:
    """Has only the title, and a note if there is no finding."""
    return Table(
        "Findings", note="Its use shows nothing that its owner should change." * bool(job.runs and not job.findings)
    )


def runs_table(job: JobReport) -> Table:
    header = ("job", "run", "started", "state", "run time", "nodes", "CPUs", "busy", "memory asked", "booked", "peak")
    rows = [
        (
            *(run.job_id, str(run.number), run.start_time[:19].replace("T", " "), run.state),
            *(format_seconds(run.elapsed_s), f"{run.nodes:,}", f"{run.cpus:,}", _cpus(run)),
            *(
                format_mib(mib or None) or "unknown"
                for mib in (run.requested_memory_mib, run.booked_memory_mib, run.peak_memory_mib)
            ),
        )
        for run in job.runs
    ]
    # The opening figures say the same of a job's only run.
    return Table("Runs", header, rows if job.run_count > 1 else ())


def _of_run(job: JobReport, run: RunReport) -> str:
    if job.parts > 1:
        return f" of {run.job_id}"
    return f" of run {run.number}" if job.run_count > 1 else ""


def timeline_table(job: JobReport, run: RunReport) -> Table:
    """Has only the title and the note, for the plots that follow."""
    which = f", which {' and '.join(run.picked_because)}" if run.picked_because else ""
    title, timeline = f"Timeline{_of_run(job, run)}{which}", run.timeline
    if not timeline:
        return Table(title, note=f"There is no timeline. {run.why_no_timeline}")
    note = f"Figures are per node, and each point is the highest sample in {timeline.step_s:,.0f} s."
    if timeline.nodes_reported > 1:
        note += " A line is the highest node, its band reaches down to the lowest, and dots mark the average."
    return Table(title, note=note + " What is not known is left blank." * (not timeline.whole))


def _what_is_missing(run: RunReport) -> str:
    if not run.timeline or run.timeline.whole:
        return ""
    if run.timeline.nodes_reported < run.nodes:
        return (
            f"Only {run.timeline.nodes_reported:,} of its {run.nodes:,} nodes reported. The others had no agent, "
            "or the job started nothing on them."
        )
    return "The agents saw only part of this run."


def series_table(job: JobReport, run: RunReport) -> Table:
    curves = run.timeline.series if run.timeline else {}
    rows = [
        (label.name, label.show(curve.mean), label.show(curve.peak), f"{curve.share_known:.0%}")
        for series, label in LABELS.items()
        if (curve := curves.get(series))
    ]
    title = f"Use per node{_of_run(job, run)}"
    return Table(title, ("series", "mean", "highest", "share of the run measured"), rows, _what_is_missing(run))


def nodes_table(job: JobReport, run: RunReport) -> Table:
    title = f"Nodes{_of_run(job, run)}"
    if not run.timeline or run.nodes == 1:
        return Table(title)
    shown = [series for series in (Series.CPUS, Series.GPUS) if series in run.timeline.series]
    rows = [
        (
            *(each.node, format_seconds(each.watched_s), format_mib(each.peak_memory_mib) or "unknown"),
            *(_number(each.means[series]) if series in each.means else "unknown" for series in shown),
        )
        for each in run.node_use
    ]
    reported = run.timeline.nodes_reported
    note = f"These are the busiest and the idlest of {reported:,} nodes." if len(rows) < reported else ""
    return Table(title, ("node", "watched for", "peak memory", *(LABELS[each].name for each in shown)), rows, note)


def print_job(job: JobReport) -> None:
    print_wrapped(lead(job))
    say()
    for figure in job_figures(job):
        say(f"  {figure.label}: {figure.value}. {figure.detail}")
    findings = [Table(f"Finding: {label}", note=text) for label, text in finding_points(job)]
    print_tables([findings_table(job), *findings, runs_table(job)])
    for run in job.runs:
        print_tables([series_table(job, run), nodes_table(job, run)] if run.timeline else [timeline_table(job, run)])
