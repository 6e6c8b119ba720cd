"""Learns how instruction rate and power follow the CPU frequency, from the counters of a run at the top frequency.

`runs` is a frame with the columns `family`, `program`, `frequency_mhz`, `seconds` and `joules`, and any number of
counters. All runs of a family do the same work, so its instruction rate is the inverse of `seconds`.
"""

import numpy as np
import pandas as pd

from trainer.model.baseline import sigmoid
from trainer.model.trees import Trees, boost

FOLDS = 10
TREES = 100
# One family's timings can be far off, so each leaf rests on several.
FAMILIES_IN_LEAF = 3
# Counters say much the same as each other, and no tree should lean on just one. Families are too few to bin.
_PARAMETERS = {"feature_fraction": 0.7, "min_data_in_bin": 1}


def counters_of(runs: pd.DataFrame) -> list[str]:
    return sorted(set(runs.columns) - {"family", "program", "frequency_mhz", "seconds", "joules"})


def top_runs(runs: pd.DataFrame, top_mhz: int) -> pd.DataFrame:
    """By family: its program, and the median time, power and counters of its runs at the top frequency."""
    at_top = runs.assign(watts=runs.joules / runs.seconds)[runs.frequency_mhz == top_mhz].groupby("family")
    return at_top[["seconds", "watts", *counters_of(runs)]].median().assign(program=at_top.program.first())


def lower_runs(runs: pd.DataFrame, top_mhz: int) -> pd.DataFrame:
    """For each family and lower frequency: its top runs, and its `rate` and `power` as shares of theirs."""
    lower = runs.assign(watts=runs.joules / runs.seconds)[runs.frequency_mhz < top_mhz]
    medians = lower.groupby(["family", "frequency_mhz"])[["seconds", "watts"]].median().reset_index()
    both = medians.merge(top_runs(runs, top_mhz).reset_index(), on="family", suffixes=("_lower", ""))
    rate, power = both.seconds / both.seconds_lower, both.watts_lower / both.watts
    return both.assign(rate=rate, power=power, slowdown=1 / rate - 1, saving=1 - power / rate)


class FrequencyModel:
    """The trees give two figures that change little with the frequency, so each frequency's runs inform the others.

    slowdown = clock_share x (top / frequency - 1), where clock_share is the part of the run that follows the clock
    power = (frequency / top) ^ exponent, as a share of the power at the top
    """

    def __init__(self, measured: pd.DataFrame, top_mhz: int, counters: list[str]) -> None:
        """`measured` is from `lower_runs`."""
        self._top_mhz, self._features = top_mhz, [*counters, "watts"]
        clock = measured.frequency_mhz / top_mhz
        shares = measured.assign(clock_share=measured.slowdown / (1 / clock - 1))
        families = shares.groupby("family")[[*self._features, "clock_share"]].median()
        # Log odds are finest near 0, where a small error is multiplied by the longest steps down.
        parameters = _PARAMETERS | {"objective": "cross_entropy", "min_data_in_leaf": FAMILIES_IN_LEAF}
        rows, labels = families[self._features].to_numpy(float), families.clock_share.clip(0, 1).to_numpy()
        self._clock_share = Trees(boost(parameters, TREES, rows, labels))
        rows_in_leaf = FAMILIES_IN_LEAF * len(measured) // len(families)
        parameters = _PARAMETERS | {"objective": "l1", "min_data_in_leaf": rows_in_leaf}
        exponents = np.log(measured.power.to_numpy()) / np.log(clock.to_numpy())
        self._exponent = Trees(boost(parameters, TREES, self._with_frequency(measured), exponents))

    def _with_frequency(self, rows: pd.DataFrame) -> np.ndarray:
        return rows[[*self._features, "frequency_mhz"]].to_numpy(float)

    def predict(self, wanted: pd.DataFrame) -> pd.DataFrame:
        """Adds what is expected to rows that each have a family's top runs and a lower frequency."""
        clock = wanted.frequency_mhz / self._top_mhz
        log_odds = self._clock_share.scores(wanted[self._features].to_numpy(float))
        slowdown = (1 / clock - 1) * sigmoid(log_odds.astype(np.float32))
        rate, power = 1 / (1 + slowdown), clock ** self._exponent.scores(self._with_frequency(wanted))
        return wanted.assign(
            expected_rate=rate, expected_power=power, expected_slowdown=slowdown, expected_saving=1 - power / rate
        )


def held_out_predictions(measured: pd.DataFrame, top_mhz: int, counters: list[str]) -> pd.DataFrame:
    """Each row as predicted by a model that saw no run of its program. Needs two programs."""
    fold = pd.factorize(measured.program, sort=True)[0] % FOLDS
    return pd.concat(
        FrequencyModel(measured[fold != each], top_mhz, counters).predict(measured[fold == each])
        for each in np.unique(fold)
    )
