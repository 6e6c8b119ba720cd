"""Learns the memory of a family whose runs all end before Slurm has measured them.

A reading is then only a lower bound. But a run that completes under a limit shows that the limit was enough, and a
wrong guess costs a rerun of seconds, so the limit is lowered step by step.
"""

from msgspec import Struct

from feature_store.features.windows import WINDOW_RUNS
from feature_store.units import MINUTE

# A run that is longer than this is not cheap to repeat.
BRIEF_S = 5 * MINUTE
# Each step divides the limit by this. The limit stays this far above any reading, and above any limit that killed.
STEP, MARGIN = 4, 2


class BriefRuns(Struct, gc=False, array_like=True):
    """Sizes are MiB per node."""

    last_end: float = 0
    # The most that a run is known to have needed.
    needed: float = 0
    kills: int = 0
    # The lowest limits under which runs have completed since the last kill, in order.
    completed_under: list[float] = []

    def add(self, time: float, limit: float, reading: float, killed: bool, completed: bool) -> None:
        self.last_end, self.needed = max(time, self.last_end), max(self.needed, limit if killed else reading)
        self.kills += killed
        enough = [each for each in (*self.completed_under, *[limit] * (completed and not killed)) if each > self.needed]
        self.completed_under = sorted(enough)[:WINDOW_RUNS]

    def limits(self, runs_needed: int) -> tuple[float, float] | None:
        """The lowest limit that has been enough for so many runs, and the next one to try."""
        if len(self.completed_under) < runs_needed:
            return None
        proven = self.completed_under[runs_needed - 1]
        return max(proven, MARGIN * self.needed), max(proven / STEP, MARGIN * self.needed)

    def runs_within(self, limit: float) -> int:
        return sum(each <= limit for each in self.completed_under)
