"""Gives a run the figures that its nodes' agents measured, if together they saw all of it."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from feature_store.node_report import NodeReport, Series
from feature_store.records import Run

AGENT_FIELDS = ("peak_memory_mib", "peak_trusted", "peak_from_agent", "energy_j", "instructions", "cycles")
# The agent looks at memory every second, so it knows too little of a shorter stay.
LEAST_STAY_S = 2
# Accounting's run time includes the launch, and a node without the batch script has the job only during its steps.
LAUNCH_S, LEAST_SHARE_SEEN = 5, 0.9


def saw_whole_run(run: Run, reports: Sequence[NodeReport]) -> bool:
    stays_s: defaultdict[str, float] = defaultdict(float)
    for report in reports:
        stays_s[report.node] += report.end_time - report.start_time
    least_s = max(LEAST_STAY_S, LEAST_SHARE_SEEN * run.elapsed_s - LAUNCH_S)
    # A report from before the run is of another run too.
    are_whole = all(each.whole and each.start_time > run.start_time - LAUNCH_S for each in reports)
    return are_whole and len(stays_s) == run.nodes and min(stays_s.values()) >= least_s


def with_agent_figures(run: Run, reports: Sequence[NodeReport]) -> Run:
    peaks = [each.peak_memory_mib or 0 for each in reports]
    if not any(peaks) or not saw_whole_run(run, reports):
        return run
    return replace(
        run,
        peak_memory_mib=max(peaks),
        # A run that was killed needed more than it reached.
        peak_trusted=not run.out_of_memory,
        peak_from_agent=True,
        energy_j=run.energy_j or _total(reports, Series.POWER),
        instructions=_total(reports, Series.INSTRUCTIONS),
        cycles=_total(reports, Series.CYCLES),
    )


def _total(reports: Sequence[NodeReport], series: Series) -> float | None:
    total = 0.0
    for report in reports:
        track, stay_s = report.tracks.get(series), report.end_time - report.start_time
        if track is None or track.known_s < LEAST_SHARE_SEEN * stay_s:
            return None
        total += track.mean * stay_s
    return total or None
