"""Models of CPU use and of failure. They serve advice only, and no request is changed by them."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from feature_store.records import Run
from trainer.advice.features import cpu_share
from trainer.model.baseline import sigmoid
from trainer.model.trees import Trees, boost

# The trees name their features, so adding a feature needs no new format.
FORMAT = 2
TREES = 150
MIN_RUNS = 10
_PARAMETERS = {
    "num_leaves": 15,
    "learning_rate": 0.06,
    "feature_fraction": 0.5,
    "min_data_in_leaf": 20,
    "lambda_l2": 10,
}
_WIDE_FIRST = ("user", "cpus", "request", "family", "family_and_cpus", "family_and_request")
# Each guess at a job's CPU share comes from the last of these features that has a value. A set of trees corrects each
# guess, and the median of the three counts.
_GUESSES = [
    [f"{what}_cpus_busy.{group}" for group in groups]
    for what, groups in (("median", _WIDE_FIRST), ("median", _WIDE_FIRST[3:]), ("last", _WIDE_FIRST))
]


def _with_guess(table: pd.DataFrame, sources: list[str]) -> pd.DataFrame:
    """Adds the guess, or else the share that is one CPU, and measures the other shares from it."""
    one_cpu = 1 / table.cpus
    guess = table[sources].ffill(axis=1).iloc[:, -1].fillna(one_cpu)
    shares = table.filter(regex="cpu_share|cpus_busy")
    others = table.drop(columns=shares.columns)
    return pd.concat(
        [others, shares.sub(guess, axis=0), guess.rename("guess"), (one_cpu - guess).rename("one_cpu")], axis=1
    )


def _scores(trees: Trees, table: pd.DataFrame) -> NDArray[Any]:
    return trees.scores(table[list(trees.feature_names)].to_numpy())


class Adviser:
    def __init__(self, format: int, cpu_trees: str, failure_trees: str) -> None:
        """`cpu_trees` is a JSON list with the trees for each guess, and is empty if CPU use was not measured."""
        self.stored = {"format": format, "cpu_trees": cpu_trees, "failure_trees": failure_trees}
        self._cpu, self._failure = [Trees(text) for text in json.loads(cpu_trees)], Trees(failure_trees)

    def cpu_shares(self, table: pd.DataFrame) -> NDArray[Any] | None:
        guessed = (_with_guess(table, sources) for sources in _GUESSES)
        corrected = [each.guess + _scores(trees, each) for trees, each in zip(self._cpu, guessed, strict=False)]
        return np.median(corrected, axis=0).clip(0.01, 1) if corrected else None

    def failure_chances(self, table: pd.DataFrame) -> NDArray[Any]:
        return sigmoid(_scores(self._failure, table))


def fit_adviser(runs: Sequence[Run], table: pd.DataFrame) -> Adviser:
    """`table` has the features of each run."""
    outcomes = pd.DataFrame(
        [(run.family, run.cpus, run.failed, cpu_share(run)) for run in runs],
        index=table.index,
        columns=["family", "cpus", "failed", "share"],
    ).astype({"share": float})
    outcomes["weight"] = outcomes.groupby("family").family.transform("size") ** -0.25
    failure = boost(_PARAMETERS | {"objective": "binary"}, TREES, table, outcomes.failed, weight=outcomes.weight)
    timed, cpu_trees = outcomes.dropna(), []
    for sources in _GUESSES if len(timed) >= MIN_RUNS else ():
        rows = _with_guess(table.loc[timed.index], sources)
        errors, weights = timed.share - rows.guess, timed.weight * timed.cpus
        cpu_trees.append(boost(_PARAMETERS | {"objective": "l1"}, TREES, rows, errors, weight=weights))
    return Adviser(format=FORMAT, cpu_trees=json.dumps(cpu_trees), failure_trees=failure)
