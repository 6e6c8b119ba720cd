"""A trained model: the chance that a job's memory, or run time, exceeds each rung of its ladder."""

import numpy as np
from msgspec import Struct

from feature_store.errors import SlurmfitError
from trainer import _scoring
from trainer.baseline import TERM_COLUMNS, rows_and_terms
from trainer.inputs import COLUMN_NAMES, LADDER, RUNGS, Floats
from trainer.outlook import Outlook, Outlooks
from trainer.trees import Trees

# Goes up with any change to inputs.py or _scoring.c, and the old format must then stay readable.
FORMAT = 1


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
        self._weights = weights
        if len(weights) != 4 * (len(TERM_COLUMNS) + 1) or not np.isfinite(np.frombuffer(weights, "f")).all():
            raise ValueError("its coefficients are damaged")

    def outlook(self, row: bytes) -> Outlook:
        """Of one job's inputs for this resource."""
        return Outlook(_scoring.outlooks(row, self._weights, *self.trees.layout))

    def outlooks(self, inputs: Floats) -> Outlooks:
        packed = _scoring.outlooks(inputs.tobytes(), self._weights, *self.trees.layout)
        return np.frombuffer(packed, np.float32).reshape(-1, 2, RUNGS)

    def contributions(self, inputs: Floats, share: float) -> dict[str, float]:
        """How far each feature moved the log odds of exceeding this multiple of the request."""
        row, terms = (each[0, 0] for each in rows_and_terms(inputs[None], np.log([[share]], dtype=np.float32)))
        by_column = self.trees.contributions(row)
        np.add.at(by_column, TERM_COLUMNS, (terms * np.frombuffer(self._weights, "f"))[:-1])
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

    def outlooks(self, inputs: Floats, resource: int) -> Outlooks:
        """Of one resource's inputs for many jobs. Without a classifier, every rung is sure to be exceeded."""
        if classifier := self.classifiers[resource]:
            return classifier.outlooks(inputs)
        return np.stack([np.exp(inputs[:, LADDER]), np.ones_like(inputs[:, LADDER])], axis=1)
