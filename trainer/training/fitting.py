"""Fits a model to a training set."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from feature_store.resource import MEMORY, RESOURCES, TIME, Resource
from trainer.features.definitions import Kind
from trainer.features.inputs import CURRENT, LIMITS
from trainer.features.limits import LIMIT_COUNT
from trainer.model.baseline import fit_baseline, terms_of
from trainer.model.model import FORMAT, Model, StoredModel
from trainer.model.trees import boost
from trainer.training.dataset import Dataset, labels

MIN_RUNS = 20
# A large data set is sampled down to about this many rows, by taking fewer limits of each job.
ROWS_WANTED, MIN_LIMITS = 60_000, 4
TREES = 40
# Large families are weighted down, since their jobs repeat each other.
FAMILY_DAMPING = 0.25
# Long runs count for a little more, since they hold the memory-hours.
DURATION_EMPHASIS = 0.3
_PARAMETERS = {
    "objective": "binary",
    "num_leaves": 16,
    "max_bin": 63,
    "feature_fraction": 0.4,
    "min_data_in_leaf": 60,
    "lambda_l2": 10,
}
_LEARNING_RATES = {MEMORY: 0.15, TIME: 0.2}


def fit_model(data: Dataset, count: int, total_runs: int) -> Model:
    """From the first `count` examples. The store gives it a version when it is published."""
    with ThreadPoolExecutor(len(RESOURCES)) as pool:
        (memory_trees, memory_weights), (time_trees, time_weights) = pool.map(partial(_fit, data, count), RESOURCES)
    stored = StoredModel(
        version=0,
        format=FORMAT,
        trained_through=int(data.outcomes.known_at.iloc[count - 1]),
        runs=total_runs,
        memory_trees=memory_trees,
        time_trees=time_trees,
        memory_weights=memory_weights,
        time_weights=time_weights,
    )
    return Model(stored)


def _fit(data: Dataset, count: int, resource: Resource) -> tuple[str | None, bytes | None]:
    usable = np.flatnonzero(~np.isnan(data.need(resource)[:count]))
    if len(usable) < MIN_RUNS // 3:
        return None, None
    inputs, outcomes = data.inputs[usable, resource], data.outcomes.iloc[usable]
    each = min(LIMIT_COUNT, max(MIN_LIMITS, ROWS_WANTED // len(usable)))
    limits = np.random.default_rng(0).permuted(inputs[:, LIMITS], axis=1)[:, :each]
    exceeded, known = labels(data.need(resource)[usable], data.is_bound(resource)[usable], np.exp(limits))
    if not known.any():
        return None, None
    by_job = outcomes.groupby("family").family.transform("size") ** -FAMILY_DAMPING
    if resource is MEMORY:
        by_job *= (outcomes.elapsed_s + 60) ** DURATION_EMPHASIS
    weights = (by_job / by_job.mean()).to_numpy(np.float32).repeat(known.sum(axis=1))
    columns, exceeded = CURRENT.columns(inputs, limits)[known], exceeded[known]
    terms = terms_of(CURRENT, columns)
    coefficients = fit_baseline(terms, exceeded, weights)
    parameters = _PARAMETERS | {
        "learning_rate": _LEARNING_RATES[resource],
        # The chance of exceeding a limit may only fall as the limit rises.
        "monotone_constraints": [0 if feature.kind is Kind.CONTEXT else -1 for feature in CURRENT.features],
    }
    trees = boost(parameters, TREES, columns, exceeded, CURRENT.names, weight=weights, init_score=terms @ coefficients)
    return trees, coefficients.astype("<f4").tobytes()
