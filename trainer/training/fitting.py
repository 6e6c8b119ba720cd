"""Fits a model to a training set."""

from math import ceil, sqrt

import numpy as np
from numpy.typing import NDArray

from feature_store.resource import MEMORY, RESOURCES, TIME, Resource
from trainer.features.definitions import Kind
from trainer.features.inputs import CURRENT, LIMITS, Floats
from trainer.features.limits import LIMIT_COUNT
from trainer.model.baseline import fit_baseline, sigmoid, terms_of
from trainer.model.model import FORMAT, Model, StoredModel
from trainer.model.trees import boost
from trainer.training.dataset import Dataset, family_weights, labels

MIN_RUNS = 20
# The rows of one job say much the same, so the more jobs, the fewer limits of each: rows grow as the root of the jobs.
ROWS_BY_ROOT_OF_JOBS = 300
# The rows weigh as much as every limit of every case would, up to this. The penalties are measured against it.
MOST_WEIGHT = 60_000
# The trees take this share of the rows, drawn by how far the baseline missed them, plus a little so that any may come.
TREE_SHARE, LEAST_MISS = 0.25, 0.02
TREES = 40
# Long runs count for a little more, since they hold the memory-hours.
DURATION_EMPHASIS = 0.3
_PARAMETERS = {
    "objective": "binary",
    "num_leaves": 16,
    "max_bin": 31,
    "bin_construct_sample_cnt": 2000,
    "feature_fraction": 0.4,
    "min_data_in_leaf": 20,
    "lambda_l2": 30,
}
_LEARNING_RATES = {MEMORY: 0.15, TIME: 0.2}


def fit_model(data: Dataset, count: int, total_runs: int) -> Model:
    """From the first `count` examples. The store gives it a version when it is published."""
    (memory_trees, memory_weights), (time_trees, time_weights) = (_fit(data, count, each) for each in RESOURCES)
    stored = StoredModel(
        version=0,
        format=FORMAT,
        trained_through=int(data.outcomes["known_at"][count - 1]),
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
    inputs, outcomes = data.inputs[usable, resource], data.outcomes[usable]
    random, each = np.random.default_rng(0), min(LIMIT_COUNT, ceil(ROWS_BY_ROOT_OF_JOBS / sqrt(len(usable))))
    evenly_spaced = (np.arange(each) * LIMIT_COUNT + random.integers(LIMIT_COUNT, size=(len(usable), 1))) // each
    limits = np.take_along_axis(inputs[:, LIMITS], evenly_spaced, axis=1)
    exceeded, known = labels(data.need(resource)[usable], data.is_bound(resource)[usable], np.exp(limits))
    if known.sum() < MIN_RUNS:
        return None, None
    if resource is MEMORY:
        by_job, cases = (
            family_weights(outcomes["family"]) * (outcomes["elapsed_s"] + 60) ** DURATION_EMPHASIS,
            len(usable),
        )
    else:
        by_job, cases = _burst_weights(outcomes["family"], inputs[:, LIMITS])
    by_job *= min(MOST_WEIGHT, LIMIT_COUNT * cases) / each / by_job.sum()
    weights = by_job.astype(np.float32).repeat(known.sum(axis=1))
    columns, exceeded = CURRENT.columns(inputs, limits)[known], exceeded[known]
    terms = terms_of(CURRENT, columns)
    coefficients = fit_baseline(terms, exceeded, weights)
    log_odds = terms @ coefficients
    # A row's weight is divided by its chance of being drawn, so the loss is the same on average.
    misses = weights * (np.abs(exceeded - sigmoid(log_odds)) + LEAST_MISS)
    chances = (TREE_SHARE * misses / misses.mean()).clip(max=1)
    drawn = random.random(len(chances)) < chances
    parameters = _PARAMETERS | {
        "learning_rate": _LEARNING_RATES[resource],
        # The chance of exceeding a limit may only fall as the limit rises.
        "monotone_constraints": [0 if feature.kind is Kind.CONTEXT else -1 for feature in CURRENT.features],
    }
    per_row = {"weight": (weights / chances)[drawn], "init_score": log_odds[drawn]}
    trees = boost(parameters, TREES, columns[drawn], exceeded[drawn], CURRENT.names, **per_row)
    return trees, coefficients.astype("<f4").tobytes()


def _burst_weights(families: NDArray[np.int64], limits: Floats) -> tuple[NDArray[np.float64], int]:
    """Jobs with one request and one history, and so the same limits, count as one case. Also the number of cases."""
    situations = families ^ limits.sum(axis=1).view(np.int32)
    _, first, burst, sizes = np.unique(situations, return_index=True, return_inverse=True, return_counts=True)
    return (family_weights(families[first]) / sizes)[burst], len(sizes)
