"""What Slurm's sampling interval costs. Doctor asks too, so this needs no pandas."""

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from feature_store.readers.peaks import SAMPLES_NEEDED
from feature_store.units import HOUR

# The intervals that are suggested, longest first, since sampling takes processor time from jobs.
INTERVALS_S = (30, 15, 10, 5, 2, 1)
# Of the requested memory-time. Most sites have many brief runs, which together ask for next to nothing.
WORTH_ADVICE = 0.05


class SamplingCost(Struct, frozen=True, kw_only=True):
    interval_s: int
    runs: int
    # Those that ended before Slurm had measured their memory, and the memory-time that they asked for.
    brief_runs: int
    gib_hours_requested: float
    share_of_gib_hours: float
    # None if no shorter interval would measure any of them.
    setting: str | None
    runs_reached: int

    @property
    def finding(self) -> str:
        return (
            f"{self.brief_runs:,} of {self.runs:,} runs were too brief to be measured with a sample every "
            f"{self.interval_s} s. They asked for {self.gib_hours_requested:,.1f} GiB-hours, "
            f"{self.share_of_gib_hours:.2%} of all that was requested."
        )

    @property
    def fix(self) -> str:
        if not self.setting or self.share_of_gib_hours < WORTH_ADVICE:
            return ""
        return (
            f"{self.setting} in slurm.conf would measure {self.runs_reached:,} of them. "
            "If ingest.sample_interval is set, change it to match."
        )


def sampling_cost(elapsed_s: ArrayLike, trusted: ArrayLike, job_mib: ArrayLike, interval_s: int) -> SamplingCost:
    """`job_mib` is each run's request on all of its nodes. Runs without one have nothing to gain."""
    seconds, mib = np.asarray(elapsed_s, float), np.nan_to_num(np.asarray(job_mib, float))
    brief = (mib > 0) & ~np.asarray(trusted, bool) & (seconds < SAMPLES_NEEDED * interval_s)
    gib_hours = seconds * mib / 1024 / HOUR
    reached = {each: int((seconds[brief] >= SAMPLES_NEEDED * each).sum()) for each in INTERVALS_S}
    # The longest interval that does most of what the shortest would.
    better_s = next((each for each, count in reached.items() if count > reached[1] / 2), None)
    return SamplingCost(
        interval_s=interval_s,
        runs=len(brief),
        brief_runs=int(brief.sum()),
        gib_hours_requested=float(gib_hours[brief].sum()),
        share_of_gib_hours=float(gib_hours[brief].sum() / (gib_hours.sum() or 1)),
        setting=f"JobAcctGatherFrequency=task={better_s}" if better_s else None,
        runs_reached=reached[better_s] if better_s else 0,
    )
