"""What lower CPU frequencies saved, measured against the control group of the same families."""

from math import exp, sqrt

import numpy as np
import pandas as pd
from msgspec import Struct

from job_submit.reports.waits import FEWEST, T_SUBMISSIONS

JOULES_IN_KWH = 3.6e6


class EnergySaved(Struct, frozen=True, kw_only=True):
    """The figures are None if too few submissions can be compared."""

    jobs_lowered: int
    jobs_in_shadow: int
    # The mean of what was predicted for both.
    expected_saving: float | None
    # The submissions that completed with a measured energy, in families that have both kinds.
    lowered: int
    control: int
    # Shares of the control group's energy and run time. A 95% interval is about the figure, plus or minus its margin.
    saving: float | None = None
    saving_margin: float | None = None
    slowdown: float | None = None
    slowdown_margin: float | None = None
    kwh_saved: float | None = None


def energy_saved(jobs: pd.DataFrame) -> EnergySaved | None:
    """None if no job was given a lower frequency, or would have been."""
    chosen = jobs.expected_saving.notna() | jobs.frequency_lowered
    if not chosen.any():
        return None
    measured = jobs[(jobs.frequency_lowered | jobs.frequency_control) & ~jobs.failed & (jobs.energy_j > 0)]
    measured = measured.assign(energy=np.log(measured.energy_j), time=np.log(measured.elapsed_s.clip(lower=1)))
    # An array's tasks are drawn together, so they count as one.
    each = measured.groupby(["family", "decided_at", "frequency_lowered"], as_index=False)[["energy", "time"]].mean()
    each = each[each.groupby("family").frequency_lowered.transform("nunique") == 2]
    lowered, expected = int(each.frequency_lowered.sum()), jobs.expected_saving.mean()
    figures = {}
    if min(lowered, len(each) - lowered) >= FEWEST:
        (energy, energy_margin), (time, time_margin) = _ratio(each, "energy"), _ratio(each, "time")
        figures = {"saving": 1 - energy, "saving_margin": energy_margin}
        figures |= {"slowdown": time - 1, "slowdown_margin": time_margin}
        figures["kwh_saved"] = float(jobs.energy_j[jobs.frequency_lowered].sum()) * (1 / energy - 1) / JOULES_IN_KWH
    return EnergySaved(
        jobs_lowered=int(jobs.frequency_lowered.sum()),
        jobs_in_shadow=int((chosen & ~jobs.frequency_lowered).sum()),
        expected_saving=None if pd.isna(expected) else float(expected),
        lowered=lowered,
        control=len(each) - lowered,
        **figures,
    )


def _ratio(each: pd.DataFrame, logarithm: str) -> tuple[float, float]:
    """Lowered to control, and its margin. Families differ far more than the two do, so each has a mean of its own."""
    values = each[["frequency_lowered", logarithm]].astype(float)
    x, y = (values - values.groupby(each.family).transform("mean")).to_numpy().T
    slope = x @ y / (x @ x)
    variance = ((y - slope * x) ** 2).sum() / (len(each) - each.family.nunique() - 1)
    return exp(slope), exp(slope) * T_SUBMISSIONS * sqrt(variance / (x @ x))
