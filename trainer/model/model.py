"""A trained model: the chance that a job's memory, or run time, exceeds each of its candidate limits."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from feature_store.errors import SlurmfitError
from feature_store.resource import RESOURCES, Resource
from trainer.features.inputs import CURRENT, LIMITS, Floats, feature_set
from trainer.model.baseline import sigmoid, term_columns, terms_of
from trainer.model.curve import Curve
from trainer.model.trees import Trees

# The trees name their features, so adding a feature needs no new format.
FORMAT = 2
# Bounds the memory that scoring takes.
_JOBS_AT_ONCE = 500


class StoredModel(Struct, frozen=True, kw_only=True):
    """LightGBM's text format and the baseline's coefficients. A resource with too little history has neither."""

    version: int
    format: int
    trained_through: int
    runs: int
    memory_trees: str | None
    time_trees: str | None
    memory_weights: bytes | None
    time_weights: bytes | None


class Classifier(NamedTuple):
    trees: Trees
    weights: Floats

    def log_odds(self, columns: Floats, terms: Floats) -> Floats:
        """Has the shape of `columns`, less its last axis."""
        log_odds = terms @ self.weights
        log_odds += self.trees.scores(columns.reshape(-1, columns.shape[-1])).reshape(log_odds.shape)
        return log_odds


class Model:
    def __init__(self, stored: StoredModel) -> None:
        self.stored = stored
        if stored.format < FORMAT:
            raise SlurmfitError(
                f"model {stored.version} has an old format. The hourly training replaces it, as does `slurmfit train`."
            )
        try:
            self._load(stored)
        except ValueError as error:
            raise SlurmfitError(
                f"model {stored.version} does not load: {error}. Run `slurmfit train` or `slurmfit model rollback`."
            ) from None

    def _load(self, stored: StoredModel) -> None:
        if stored.format > FORMAT:
            raise ValueError(f"it has format {stored.format}, from a newer slurmfit")
        pairs = ((stored.memory_trees, stored.memory_weights), (stored.time_trees, stored.time_weights))
        self.classifiers = {
            resource: Classifier(trees=Trees(trees), weights=np.frombuffer(weights or b"", "<f4"))
            for resource, (trees, weights) in zip(RESOURCES, pairs, strict=True)
            if trees
        }
        names = next((each.trees.feature_names for each in self.classifiers.values()), CURRENT.names)
        self.features = feature_set(names)
        for trees, weights in self.classifiers.values():
            if len(trees.feature_names) != len(self.features.names):
                raise ValueError("it was trained on other features")
            if len(weights) != len(term_columns(self.features)) + 1 or not np.isfinite(weights).all():
                raise ValueError("its coefficients are damaged")

    def curves_of_job(self, inputs: Floats) -> list[Curve | None]:
        """One for each resource. Both are worked out together, because on the submit path each NumPy call counts."""
        columns = self.features.columns(inputs, inputs[:, LIMITS])
        terms, log_odds = terms_of(self.features, columns), np.zeros(columns.shape[:2], np.float32)
        for resource, classifier in self.classifiers.items():
            log_odds[resource] = classifier.log_odds(columns[resource], terms[resource])
        limits, chances = np.exp(inputs[:, LIMITS]), _chances(log_odds)
        return [Curve(limits[each], chances[each]) if each in self.classifiers else None for each in RESOURCES]

    def curves(self, inputs: Floats, resource: Resource) -> Curve:
        """Of one resource of many jobs. Without a classifier, every limit is sure to be exceeded."""
        chances = np.ones_like(inputs[:, LIMITS])
        for start in range(0, len(inputs), _JOBS_AT_ONCE) if resource in self.classifiers else ():
            some = slice(start, start + _JOBS_AT_ONCE)
            columns = self.features.columns(inputs[some], inputs[some, LIMITS])
            chances[some] = _chances(self.classifiers[resource].log_odds(columns, terms_of(self.features, columns)))
        return Curve(np.exp(inputs[:, LIMITS]), chances)

    def contributions(self, inputs: Floats, resource: Resource, share: float) -> dict[str, float]:
        """By each feature's words, how far it moved the log odds of exceeding this multiple of the request."""
        trees, weights = self.classifiers[resource]
        row = self.features.columns(inputs[None], np.log([[share]], dtype=np.float32))[0, 0]
        by_column = trees.contributions(row)
        np.add.at(by_column, term_columns(self.features), (terms_of(self.features, row) * weights)[:-1])
        by_words: defaultdict[str, float] = defaultdict(float)
        for feature, value in zip(self.features.features, by_column.tolist(), strict=True):
            # These only restate the limit.
            if feature.name not in ("request", "unit_size"):
                by_words[feature.words] += value
        return by_words


def _chances(log_odds: Floats) -> Floats:
    # A higher limit is never likelier to be exceeded. Where the baseline says so, the higher chance counts.
    return sigmoid(np.maximum.accumulate(log_odds[:, ::-1], axis=1)[:, ::-1])
