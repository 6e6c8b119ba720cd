"""Learns the memory of a family whose runs all end before Slurm has measured them.

A reading is then only a lower bound. But a run that completes under a limit shows that the limit was enough, and a
wrong guess costs a rerun of seconds, so the limit is lowered step by step. Only a limit that Slurm really held the run
to shows anything, so shadow mode and a replay take no step.
"""

from msgspec import Struct

from feature_store.features.windows import WINDOW_RUNS
from feature_store.records import Run
from feature_store.units import MINUTE

# A run that is longer than this is not cheap to repeat.
BRIEF_S = 5 * MINUTE
# Each step divides the limit by this. The limit stays this far above any reading, and above any limit that killed.
STEP, MARGIN = 4, 2


class BriefRun(Struct, frozen=True, gc=False, kw_only=True):
    # The limit that it really ran under, and whatever Slurm read of its memory.
    limit_mib: float
    reading_mib: float
    killed: bool
    completed: bool


def brief_run_of(run: Run, lent: bool) -> BriefRun | None:
    killed = run.killed_by_cap
    if run.elapsed_s > BRIEF_S or run.peak_trusted or (run.out_of_memory and not killed):
        return None
    # A run that completes with a loan shows only that its own request was enough.
    limit_mib = run.requested_memory_mib if lent and not killed else run.applied_memory_mib or run.requested_memory_mib
    if not limit_mib:
        return None
    return BriefRun(
        limit_mib=limit_mib, reading_mib=run.peak_memory_mib or 0, killed=killed, completed=run.state == "COMPLETED"
    )


class BriefRuns(Struct, gc=False, array_like=True):
    """Sizes are MiB per node."""

    last_end: float = 0
    # The most that a run is known to have needed.
    needed: float = 0
    kills: int = 0
    # The lowest limits under which runs have completed since the last kill, in order.
    completed_under: list[float] = []

    def add(self, time: float, run: BriefRun) -> None:
        self.last_end = max(time, self.last_end)
        self.needed = max(self.needed, run.limit_mib if run.killed else run.reading_mib)
        self.kills += run.killed
        limits = [*self.completed_under, run.limit_mib] if run.completed else self.completed_under
        self.completed_under = sorted(each for each in limits if each > self.needed)[:WINDOW_RUNS]

    def limits(self, runs_needed: int) -> tuple[float, float] | None:
        """The lowest limit that has been enough for so many runs, and the next one to try."""
        if len(self.completed_under) < runs_needed:
            return None
        proven = self.completed_under[runs_needed - 1]
        return max(proven, MARGIN * self.needed), max(proven / STEP, MARGIN * self.needed)

    def runs_within(self, limit: float) -> int:
        return sum(each <= limit for each in self.completed_under)
