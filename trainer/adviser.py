"""Models of CPU use and of failure. They serve advice only, and no request is changed by them."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feature_store.lookups import Lookups
from feature_store.records import Run, Submission
from trainer.baseline import sigmoid
from trainer.habits import HABIT_NAMES, cpu_share
from trainer.inputs import Floats
from trainer.trees import Trees, boost

FORMAT = 1
TREES = 150
MIN_RUNS = 10
_PARAMETERS = {
    "num_leaves": 15,
    "learning_rate": 0.06,
    "feature_fraction": 0.5,
    "min_data_in_leaf": 20,
    "lambda_l2": 10,
}
_WIDE_FIRST = ("user", "CPUs", "request", "family", "family and CPUs", "family and request")
# Each guess at a job's CPU share comes from the last of these columns that has a value. A set of trees corrects each
# guess, and the median of the three counts.
_GUESSES = [
    [HABIT_NAMES.index(f"{what} CPUs busy ({group})") for group in groups]
    for what, groups in (("median", _WIDE_FIRST), ("median", _WIDE_FIRST[3:]), ("last", _WIDE_FIRST))
]
_SHARES = [column for column, name in enumerate(HABIT_NAMES) if "CPU share" in name or "CPUs busy" in name]


def _guessed(habits: Floats, columns: list[int]) -> tuple[Floats, Floats]:
    """A guess, or else the share that is one CPU; and the habits with their shares measured from it."""
    guess = one_cpu = np.reciprocal(habits[:, HABIT_NAMES.index("CPUs")])
    for column in columns:
        guess = np.where(np.isnan(habits[:, column]), guess, habits[:, column])
    rows = np.column_stack([habits, guess, one_cpu - guess])
    rows[:, _SHARES] -= guess[:, None]
    return guess, rows


class Adviser:
    def __init__(self, cpu_trees: str, failure_trees: str) -> None:
        """`cpu_trees` is a JSON list with the trees for each guess, and is empty if CPU use was not measured."""
        self.texts = (cpu_trees, failure_trees)
        self._cpu = [Trees(text, len(HABIT_NAMES) + 2) for text in json.loads(cpu_trees)]
        self._failure = Trees(failure_trees, len(HABIT_NAMES))

    def cpu_shares(self, habits: Floats) -> NDArray[Any] | None:
        guesses = (_guessed(habits, columns) for columns in _GUESSES)
        corrected = [guess + trees.scores(rows) for trees, (guess, rows) in zip(self._cpu, guesses, strict=False)]
        return np.sort(corrected, axis=0)[1].clip(0.01, 1) if corrected else None

    def failure_chances(self, habits: Floats) -> NDArray[Any]:
        return sigmoid(self._failure.scores(habits))

    def advise(self, job: Submission, habits: list[float]) -> tuple[float | None, float]:
        """The CPUs that the job will keep busy, and its chance of failing."""
        row = np.array([habits], np.float32)
        shares = self.cpu_shares(row)
        return None if shares is None else float(shares[0]) * job.cpus, float(self.failure_chances(row)[0])


def fit_adviser(runs: Sequence[Run], habits: Floats) -> Adviser:
    sizes = Counter(run.family for run in runs)
    weights = np.array([sizes[run.family] ** -0.25 for run in runs])
    failure = boost(
        _PARAMETERS | {"objective": "binary"}, TREES, habits, np.array([run.failed for run in runs]), weight=weights
    )
    shares = np.array([cpu_share(run) for run in runs], float)
    known = ~np.isnan(shares)
    cpu_weights, cpu_trees = (weights * [run.cpus for run in runs])[known], []
    for columns in _GUESSES if known.sum() >= MIN_RUNS else ():
        guess, rows = _guessed(habits[known], columns)
        cpu_trees.append(
            boost(_PARAMETERS | {"objective": "l1"}, TREES, rows, shares[known] - guess, weight=cpu_weights)
        )
    return Adviser(json.dumps(cpu_trees), failure)


def load_adviser(lookups: Lookups) -> Adviser | None:
    rows = lookups.rows("advisers", ("cpu_trees", "failure_trees"), "AND format = ?", FORMAT)
    return Adviser(*rows[0]) if rows else None
