"""Chooses for each family the frequency that uses least energy within a slowdown. When unsure, it chooses the top."""

import numpy as np
import pandas as pd
from msgspec import Struct

from trainer.energy.model import FOLDS, FrequencyModel, counters_of, held_out_predictions, lower_runs, top_runs

# The share of families that may be slowed by more than was allowed.
MAX_OVERSLOWED = 0.05
# With fewer, not even a clean record shows that share to hold.
LEAST_FAMILIES = round(1 / MAX_OVERSLOWED)
# Trees are flat outside the range that they saw. Counters fall towards 0 as a job idles, so that side has more room.
BELOW_SEEN, ABOVE_SEEN = 0.1, 2
_BOUNDS_TRIED = 50


class FrequencyChoice(Struct, frozen=True, kw_only=True):
    frequency_mhz: int
    # As shares of the energy and of the run time at the top frequency.
    expected_saving: float = 0.0
    expected_slowdown: float = 0.0
    # Why the top was chosen without a prediction.
    doubt: str = ""


def choose_frequencies(training: pd.DataFrame, runs: pd.DataFrame, max_slowdown: float) -> dict[str, FrequencyChoice]:
    """By family of `runs`, from its runs at the top frequency alone. Both frames are as `model` describes."""
    counters, top_mhz = counters_of(training), int(training.frequency_mhz.max())
    measured = lower_runs(training, top_mhz)
    measured = measured[measured.groupby("frequency_mhz").family.transform("size") >= LEAST_FAMILIES]
    highest_mhz = int(runs.frequency_mhz.max())

    def top_for_all(mhz: int, doubt: str) -> dict[str, FrequencyChoice]:
        return dict.fromkeys(runs.family, FrequencyChoice(frequency_mhz=mhz, doubt=doubt))

    if measured.program.nunique() < FOLDS:
        needed = f"{LEAST_FAMILIES} families of {FOLDS} programs that ran at both the top and one lower frequency"
        return top_for_all(highest_mhz, f"learning needs {needed}")
    if not counters:
        return top_for_all(highest_mhz, "the runs to learn from have no counters")
    if missing := [name for name in counters if name not in runs]:
        return top_for_all(highest_mhz, f"the runs lack the {missing[0]}")
    if highest_mhz > top_mhz:
        return top_for_all(highest_mhz, f"the runs to learn from go no higher than {top_mhz} MHz")

    tops, features = top_runs(runs, top_mhz), [*counters, "watts"]
    seen = measured[features]
    within = (tops[features] >= BELOW_SEEN * seen.min()) & (tops[features] <= ABOVE_SEEN * seen.max())
    familiar = tops[within.all(axis="columns")]
    choices = top_for_all(top_mhz, f"there is no run at {top_mhz} MHz")
    unlike = FrequencyChoice(frequency_mhz=top_mhz, doubt="counters or power are missing, or unlike any seen")
    choices |= dict.fromkeys(tops.index, unlike) | dict.fromkeys(familiar.index, FrequencyChoice(frequency_mhz=top_mhz))
    if familiar.empty:
        return choices

    held_out = held_out_predictions(measured, top_mhz, counters)
    errors = (held_out.expected_saving - held_out.saving).abs().groupby(held_out.frequency_mhz).mean()
    candidates = familiar.reset_index().merge(errors.index.to_frame(index=False), how="cross")
    expected = _not_ruled_out(FrequencyModel(measured, top_mhz, counters).predict(candidates), measured, max_slowdown)
    for best in _best(expected, _safe_bound(held_out, errors, max_slowdown), errors).to_dict("records"):
        choices[best["family"]] = FrequencyChoice(
            frequency_mhz=best["frequency_mhz"],
            expected_saving=round(best["expected_saving"], 4),
            expected_slowdown=round(best["expected_slowdown"], 4),
        )
    return choices


def _best(expected: pd.DataFrame, bound: float, saving_errors: "pd.Series[float]") -> pd.DataFrame:
    """Each family's row with the largest saving, if it has one that stands out from the usual error."""
    saves = expected.expected_saving > expected.frequency_mhz.map(saving_errors)
    allowed = expected[saves & (expected.expected_slowdown < bound)]
    return allowed.sort_values("expected_saving", kind="stable").drop_duplicates("family", keep="last")


def _safe_bound(held_out: pd.DataFrame, saving_errors: "pd.Series[float]", max_slowdown: float) -> float:
    """The largest bound on the expected slowdown under which few enough unseen families were really slowed by more.

    The next family is counted as one more failure, as in conformal risk control.
    """
    safe, families = 0.0, held_out.family.nunique()
    for bound in np.linspace(0, max_slowdown, _BOUNDS_TRIED + 1):
        overslowed = (_best(held_out, bound, saving_errors).slowdown > max_slowdown).sum()
        if (overslowed + 1) / (families + 1) > MAX_OVERSLOWED:
            break
        safe = float(bound)
    return safe


def _not_ruled_out(expected: pd.DataFrame, measured: pd.DataFrame, max_slowdown: float) -> pd.DataFrame:
    """A frequency at which the family's own runs were too slow, or saved nothing, is out, and so is any lower one."""
    failed = measured[(measured.slowdown > max_slowdown) | (measured.saving <= 0)]
    return expected[
        expected.frequency_mhz > expected.family.map(failed.groupby("family").frequency_mhz.max()).fillna(0)
    ]
