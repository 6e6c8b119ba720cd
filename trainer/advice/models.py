"""Models of CPU use and of failure. They serve advice only, and no request is changed by them."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feature_store.records import Run
from trainer.advice.features import Table, cpu_share
from trainer.model.baseline import sigmoid
from trainer.model.trees import Trees, boost
from trainer.training.dataset import family_weights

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


def _with_guess(table: Table, sources: list[str]) -> Table:
    """Adds the guess, or else the share that is one CPU, and measures the other shares from it."""
    guess = one_cpu = 1 / table["cpus"]
    for source in sources:
        guess = np.where(np.isnan(table[source]), guess, table[source])
    shares = {name: values - guess for name, values in table.items() if "cpu_share" in name or "cpus_busy" in name}
    return table | shares | {"guess": guess, "one_cpu": one_cpu - guess}


def _scores(trees: Trees, table: Table) -> NDArray[Any]:
    return trees.scores(np.column_stack([table[name] for name in trees.feature_names]))


def _boosted(objective: str, table: Table, targets: NDArray[Any], weights: NDArray[Any]) -> str:
    rows = np.column_stack(list(table.values()))
    return boost(_PARAMETERS | {"objective": objective}, TREES, rows, targets, list(table), weight=weights)


class Adviser:
    def __init__(self, format: int, cpu_trees: str, failure_trees: str) -> None:
        """`cpu_trees` is a JSON list with the trees for each guess, and is empty if CPU use was not measured."""
        self.stored = {"format": format, "cpu_trees": cpu_trees, "failure_trees": failure_trees}
        self._cpu, self._failure = [Trees(text) for text in json.loads(cpu_trees)], Trees(failure_trees)

    def cpu_shares(self, table: Table) -> NDArray[Any] | None:
        guessed = (_with_guess(table, sources) for sources in _GUESSES)
        corrected = [each["guess"] + _scores(trees, each) for trees, each in zip(self._cpu, guessed, strict=False)]
        return np.median(corrected, axis=0).clip(0.01, 1) if corrected else None

    def failure_chances(self, table: Table) -> NDArray[Any]:
        return sigmoid(_scores(self._failure, table))


def fit_adviser(runs: Sequence[Run], table: Table) -> Adviser:
    """`table` has the features of each run."""
    failed, cpus, shares = np.array([(run.failed, run.cpus, cpu_share(run)) for run in runs], float).T
    weights, timed, cpu_trees = family_weights(np.array([run.family for run in runs])), ~np.isnan(shares), []
    for sources in _GUESSES if timed.sum() >= MIN_RUNS else ():
        rows = _with_guess({name: values[timed] for name, values in table.items()}, sources)
        cpu_trees.append(_boosted("l1", rows, shares[timed] - rows["guess"], (weights * cpus)[timed]))
    failure = _boosted("binary", table, failed, weights)
    return Adviser(format=FORMAT, cpu_trees=json.dumps(cpu_trees), failure_trees=failure)
