"""A trained model: the chance that a job's memory, or run time, exceeds each rung of its ladder."""

import numpy as np
from msgspec import Struct

from feature_store.errors import SlurmfitError
from trainer.baseline import TERM_COLUMNS, sigmoid, terms_of
from trainer.inputs import COLUMN_NAMES, LADDER, Floats, model_rows
from trainer.trees import Trees

# Goes up with any change to inputs.py or baseline.py, and the old format must then stay readable.
FORMAT = 1
_JOBS_AT_ONCE = 1000


class StoredModel(Struct, frozen=True):
    """LightGBM's text format and the baseline's coefficients. A resource with too little history has neither."""

    version: int
    format: int
    trained_through: int
    runs: int
    memory_trees: str | None
    time_trees: str | None
    memory_weights: bytes | None
    time_weights: bytes | None


class Classifier:
    def __init__(self, trees: str, weights: bytes) -> None:
        self.trees = Trees(trees, len(COLUMN_NAMES))
        self.weights: Floats = np.frombuffer(weights, "<f4")
        if len(self.weights) != len(TERM_COLUMNS) + 1 or not np.isfinite(self.weights).all():
            raise ValueError("its coefficients are damaged")

    def contributions(self, row: Floats) -> dict[str, float]:
        """How far each feature moved one row's log odds."""
        by_column = self.trees.contributions(row)
        np.add.at(by_column, TERM_COLUMNS, (terms_of(row) * self.weights)[:-1])
        by_name = dict.fromkeys(COLUMN_NAMES, 0.0)
        for name, value in zip(COLUMN_NAMES, by_column.tolist(), strict=True):
            by_name[name] += value
        return by_name


class Model:
    def __init__(self, stored: StoredModel) -> None:
        self.stored = stored
        pairs = ((stored.memory_trees, stored.memory_weights), (stored.time_trees, stored.time_weights))
        try:
            if stored.format != FORMAT:
                raise ValueError(f"it has format {stored.format}, from a newer slurmfit")
            self.classifiers = [Classifier(trees, weights or b"") if trees else None for trees, weights in pairs]
        except ValueError as error:
            raise SlurmfitError(
                f"model {stored.version} does not load: {error}. Run `slurmfit train` or `slurmfit model rollback`."
            ) from None
        unknown = np.zeros(len(TERM_COLUMNS) + 1, np.float32)
        self._weights = np.stack([each.weights if each else unknown for each in self.classifiers])[:, :, None]

    def chances(self, inputs: Floats) -> Floats:
        """For one job's inputs, the chance of exceeding each rung: (2, rungs). Without a classifier it is 1."""
        rows = model_rows(inputs, inputs[:, LADDER])
        log_odds = (terms_of(rows) @ self._weights)[:, :, 0]
        for resource, classifier in enumerate(self.classifiers):
            log_odds[resource] += classifier.trees.scores(rows[resource]) if classifier else np.inf
        return _falling(sigmoid(log_odds))

    def chances_of_many(self, inputs: Floats, resource: int) -> Floats:
        """The same for one resource of many jobs: (jobs, rungs)."""
        result = np.ones_like(inputs[:, LADDER])
        if classifier := self.classifiers[resource]:
            for start in range(0, len(inputs), _JOBS_AT_ONCE):
                some = inputs[start : start + _JOBS_AT_ONCE]
                rows = model_rows(some, some[:, LADDER])
                result[start : start + len(some)] = sigmoid(
                    terms_of(rows) @ classifier.weights + classifier.trees.scores(rows)
                )
        return _falling(result)


def _falling(chances: Floats) -> Floats:
    """A higher limit is never likelier to be exceeded. Where the baseline says so, the higher chance counts."""
    result: Floats = np.maximum.accumulate(chances[:, ::-1], axis=1)[:, ::-1]
    return result
