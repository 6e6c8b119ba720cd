"""What a run's figures mean for its owner, and what to change. Nothing is found in what is unknown."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from math import ceil

import numpy as np
from msgspec import Struct

from feature_store.agent_figures import LEAST_SHARE_SEEN
from feature_store.node_report import Series
from feature_store.records import Run
from feature_store.slurm.limits import SiteLimits, frees_no_memory
from feature_store.units import HOUR, MINUTE, format_mib, format_seconds
from job_submit.reports.sbatch_lines import MARGIN, rounded_memory_mib
from job_submit.reports.timeline import Curve, NodeUse, RunTimeline

# A shorter run is mostly its start.
SHORTEST_S = 10
# GPUs are only looked at now and then, and a program takes a while to reach them.
SHORTEST_GPU_S = 60
# Smaller amounts are not worth an owner's time.
LEAST_UNUSED_MIB, LEAST_GROWTH_MIB = 1024, 100
IDLE_GPU_SHARE, IDLE_NODE_SHARE, HIGH_PRESSURE, LEAST_GROWTH = 0.15, 0.25, 0.1, 0.1
GROWTH_PARTS = 6


class Kind(StrEnum):
    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_TIME = "out_of_time"
    GROWING_MEMORY = "growing_memory"
    MEMORY_PRESSURE = "memory_pressure"
    UNEVEN_NODES = "uneven_nodes"
    IDLE_GPUS = "idle_gpus"
    IDLE_CPUS = "idle_cpus"
    UNUSED_MEMORY = "unused_memory"


class Finding(Struct, frozen=True):
    kind: Kind
    job_id: str
    title: str
    text: str
    advice: str


class Busy(Struct, frozen=True):
    """CPUs or GPUs that were kept busy, on all nodes together. Accounting lacks one figure or the other."""

    mean: float | None
    most: float | None


def _known(timeline: RunTimeline | None, series: Series) -> Curve | None:
    curve = timeline.series.get(series) if timeline else None
    return curve if curve and curve.share_known >= LEAST_SHARE_SEEN else None


def _measured_busy(run: Run, curve: Curve) -> Busy:
    return Busy(curve.mean * run.nodes, run.nodes * max(filter(None, curve.average or curve.highest), default=0))


def busy_cpus(run: Run, timeline: RunTimeline | None = None) -> Busy | None:
    if curve := _known(timeline, Series.CPUS):
        return _measured_busy(run, curve)
    # Accounting loses the CPU time of processes that were killed.
    if run.cpu_time_s and run.elapsed_s and run.state == "COMPLETED":
        return Busy(run.cpu_time_s / run.elapsed_s, None)
    return None


def busy_gpus(run: Run, timeline: RunTimeline | None = None) -> Busy | None:
    if curve := _known(timeline, Series.GPUS):
        return _measured_busy(run, curve)
    if run.gpu_utilisation is not None and run.state == "COMPLETED":
        return Busy(None, run.gpu_utilisation * run.gpus)
    return None


def findings_of(
    run: Run, timeline: RunTimeline | None, nodes: Sequence[NodeUse], limits: SiteLimits | None = None
) -> list[Finding]:
    """The most serious first."""
    found = list(_limits_reached(run))
    if run.elapsed_s >= SHORTEST_S:
        found += [*_growing_memory(run, timeline), *_memory_pressure(run, nodes)]
        # Idle nodes are the cause of their idle CPUs and GPUs.
        found += [*_uneven_nodes(run, nodes)] or [*_idle_gpus(run, timeline), *_idle_cpus(run, timeline)]
    return found if frees_no_memory(run, limits) else [*found, *_unused_memory(run)]


def _limits_reached(run: Run) -> Iterator[Finding]:
    """Only the owner's own limits. The decision tells of a run that one of slurmfit's caps stopped."""
    if run.out_of_memory and not run.killed_by_cap:
        limit = f" at {format_mib(run.killed_at_mib)} a node" if run.killed_at_mib else ""
        text = f"The job, or one of its steps, was killed for lack of memory{limit}."
        yield Finding(Kind.OUT_OF_MEMORY, run.job_id, "Out of memory", text, "Ask for more with --mem.")
    if run.timed_out and run.time_limit_s and run.elapsed_s >= run.time_limit_s:
        text = f"The job was stopped at its time limit, after {format_seconds(run.elapsed_s)}."
        yield Finding(Kind.OUT_OF_TIME, run.job_id, "Out of time", text, "Ask for more with --time.")


def _growing_memory(run: Run, timeline: RunTimeline | None) -> Iterator[Finding]:
    curve = _known(timeline, Series.MEMORY)
    if not (timeline and curve):
        return
    # Every program grows as it starts, so the first part is left out. Medians pass over spikes and the exit.
    parts = np.array_split(np.array(curve.highest, float), GROWTH_PARTS)[1:]
    if any(np.isnan(part).all() for part in parts):
        return
    levels = np.array([np.nanmedian(part) for part in parts])
    rises, growth = np.diff(levels), levels[-1] - levels[0]
    if growth < max(LEAST_GROWTH_MIB, LEAST_GROWTH * levels[0]) or rises.min() < rises.mean() / 4:
        return
    between_s = timeline.step_s * (sum(map(len, parts)) - (len(parts[0]) + len(parts[-1])) / 2)
    mib_per_s = growth / between_s
    unit, unit_s = ("an hour", HOUR) if run.elapsed_s >= HOUR else ("a minute", MINUTE)
    text = f"Memory grew to the end, by about {format_mib(mib_per_s * unit_s)} {unit}, up to {format_mib(curve.peak)}."
    if not run.out_of_memory and (spare_mib := (run.requested_memory_mib or 0) - curve.peak) > 0:
        text += f" At that rate it would have reached its request {format_seconds(spare_mib / mib_per_s)} later."
    advice = "Look for a leak, or for results that could be written out. A longer run will need more memory."
    yield Finding(Kind.GROWING_MEMORY, run.job_id, "Memory keeps growing", text, advice)


def _means(nodes: Sequence[NodeUse], series: Series) -> dict[str, float]:
    return {each.node: each.means[series] for each in nodes if series in each.means}


def _memory_pressure(run: Run, nodes: Sequence[NodeUse]) -> Iterator[Finding]:
    shares = _means(nodes, Series.PRESSURE)
    if shares and shares[worst := max(shares, key=shares.__getitem__)] >= HIGH_PRESSURE:
        text = f"On {worst}, the job waited for memory {shares[worst]:.0%} of the time."
        advice = "More memory would let it run faster. Ask for it with --mem."
        if run.memory_capped:
            advice = "slurmfit had lowered its memory. Put `# slurmfit: off` in the script to keep your own request."
        yield Finding(Kind.MEMORY_PRESSURE, run.job_id, "Waiting for memory", text, advice)


def _uneven_nodes(run: Run, nodes: Sequence[NodeUse]) -> Iterator[Finding]:
    # Where a job has GPUs, they do its work, and its first node often uses more CPUs than the others.
    series, unit, allocated = (Series.GPUS, "GPUs", run.gpus) if run.gpus else (Series.CPUS, "CPUs", run.cpus)
    means = _means(nodes, series)
    if len(means) < 2 or (run.gpus and run.elapsed_s < SHORTEST_GPU_S):
        return
    busiest = max(means, key=means.__getitem__)
    idle = [mean for mean in means.values() if mean < IDLE_NODE_SHARE * means[busiest]]
    # Slurm may give some nodes far fewer CPUs than others, and then a job that uses them all is uneven too.
    most_busy = sum(means.values()) + (run.nodes - len(means)) * means[busiest]
    if means[busiest] < 0.5 or len(idle) < run.nodes / 2 or most_busy > 0.6 * _usable(run, allocated, series):
        return
    title = "One busy node among many" if len(idle) == run.nodes - 1 > 1 else "Idle nodes"
    text = (
        f"{len(idle):,} of the job's {run.nodes:,} nodes did almost nothing. {busiest} kept {means[busiest]:.1f} "
        f"{unit} busy on average, against {sum(idle) / len(idle):.1f} on an idle node."
    )
    advice = f"Start the program on every node with srun, or ask for --nodes={run.nodes - len(idle)}."
    yield Finding(Kind.UNEVEN_NODES, run.job_id, title, text, advice)


def _usable(run: Run, allocated: int, series: Series) -> int:
    """Slurm rounds a request up to whole cores, and their second threads are not the owner's waste."""
    return run.requested_cpus if series == Series.CPUS and 1 <= allocated / run.requested_cpus <= 2 else allocated


def _enough(busy: float) -> int:
    # A reading of 1.02 is one busy CPU.
    return max(1, ceil(busy - 0.1))


def _idle_cpus(run: Run, timeline: RunTimeline | None) -> Iterator[Finding]:
    busy, usable = busy_cpus(run, timeline), _usable(run, run.cpus, Series.CPUS)
    if not busy or busy.mean is None or max(1, busy.mean) > usable / 2:
        return
    text = f"The job kept {busy.mean:,.1f} of its {run.cpus:,} CPUs busy on average"
    text += "." if busy.most is None else f", and {busy.most:,.1f} at most."
    enough = _enough(busy.most or busy.mean)
    if enough > usable / 2:
        advice = "It needs them for only part of its run. Give the other parts a smaller job of their own."
    elif run.nodes > 1 and not run.gpus and enough <= run.cpus / run.nodes:
        advice = "One node has that many. Start the program on every node with srun, or ask for --nodes=1."
    else:
        advice = f"Check that the program is told to use them, or lower --cpus-per-task or --ntasks to get {enough:,}."
    yield Finding(Kind.IDLE_CPUS, run.job_id, "Idle cores", text, advice)


def _idle_gpus(run: Run, timeline: RunTimeline | None) -> Iterator[Finding]:
    busy = busy_gpus(run, timeline)
    if not (run.gpus and busy) or busy.most is None or run.elapsed_s < SHORTEST_GPU_S:
        return
    mean, enough = busy.most if busy.mean is None else busy.mean, _enough(busy.most)
    if busy.most < 0.01:
        advice = "Check that the program is built for GPUs and finds them, or ask for none."
    elif enough <= run.gpus / 2:
        advice = f"Check that the program is told to use them all, or ask for {enough} if its data fit."
    elif mean < IDLE_GPU_SHARE * run.gpus:
        advice = "Look for slow input, or for steps without GPU work that could be a job of their own."
    else:
        return
    text = f"The job kept at most {busy.most:.2f} of its {run.gpus:,} GPU{'s' * (run.gpus > 1)} busy"
    text += "." if busy.mean is None else f", and {busy.mean:.2f} on average."
    yield Finding(Kind.IDLE_GPUS, run.job_id, "Idle GPUs" if run.gpus > 1 else "Idle GPU", text, advice)


def _unused_memory(run: Run) -> Iterator[Finding]:
    asked_mib, peak_mib = run.requested_memory_mib, run.memory_needed_mib
    if not (asked_mib and peak_mib) or run.out_of_memory or run.state != "COMPLETED":
        return
    # What slurmfit has freed already, a smaller request would not free again.
    booked_mib = min(asked_mib, run.applied_memory_mib or asked_mib)
    if peak_mib < booked_mib / 2 and booked_mib - peak_mib >= LEAST_UNUSED_MIB:
        text = f"The job used at most {format_mib(peak_mib)} of the {format_mib(asked_mib)} a node that it asked for."
        advice = f"If its next run is alike, ask for --mem={format_mib(rounded_memory_mib(MARGIN * peak_mib))}."
        yield Finding(Kind.UNUSED_MEMORY, run.job_id, "Unused memory", text, advice)
