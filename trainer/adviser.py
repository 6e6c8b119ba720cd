"""Models of CPU use and of failure. They serve advice only, and no request is changed by them."""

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
_MEDIAN_SHARES = [
    HABIT_NAMES.index(f"median CPUs busy ({group})") for group in ("user", "CPUs", "family", "family and request")
]


def _usual_share(habits: Floats) -> Floats:
    """The share of the job's CPUs that the most similar runs kept busy, or else one CPU. The trees learn the rest."""
    usual: Floats = np.reciprocal(habits[:, HABIT_NAMES.index("CPUs")])
    for column in _MEDIAN_SHARES:
        usual = np.where(np.isnan(habits[:, column]), usual, habits[:, column])
    return usual


class Adviser:
    def __init__(self, cpu_trees: str | None, failure_trees: str) -> None:
        self.texts = (cpu_trees, failure_trees)
        self._cpu = Trees(cpu_trees, len(HABIT_NAMES)) if cpu_trees else None
        self._failure = Trees(failure_trees, len(HABIT_NAMES))

    def cpu_shares(self, habits: Floats) -> NDArray[Any] | None:
        return np.clip(_usual_share(habits) + self._cpu.scores(habits), 0.01, 1) if self._cpu else None

    def failure_chances(self, habits: Floats) -> NDArray[Any]:
        return sigmoid(self._failure.scores(habits).astype(np.float32))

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
    if known.sum() < MIN_RUNS:
        return Adviser(None, failure)
    departures, cpus = (shares - _usual_share(habits))[known], np.array([run.cpus for run in runs])
    return Adviser(
        boost(_PARAMETERS | {"objective": "l1"}, TREES, habits[known], departures, weight=(weights * cpus)[known]),
        failure,
    )


def load_adviser(lookups: Lookups) -> Adviser | None:
    rows = lookups.rows("advisers", ("cpu_trees", "failure_trees"), "AND format = ?", FORMAT)
    return Adviser(*rows[0]) if rows else None
