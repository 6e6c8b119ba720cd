"""Fits a model, and tries it against the current one on recent jobs that neither has seen."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from feature_store.errors import SlurmfitError
from feature_store.features import MEMORY, TIME
from trainer.baseline import fit_baseline, rows_and_terms
from trainer.dataset import Dataset, labels
from trainer.inputs import COLUMN_NAMES, LADDER, RISING_NAMES, RUNGS
from trainer.model import FORMAT, Model, StoredModel
from trainer.timeline import Example
from trainer.trees import boost
from trainer.trials import MAX_TRIALS, Trials, log_loss, run_trials

MIN_RUNS = 20
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 200
# A large data set is sampled down to about this many rows, by taking fewer rungs of each job.
ROWS_WANTED, MIN_RUNGS = 60_000, 4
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
    "monotone_constraints": [-1] * len(RISING_NAMES) + [0] * (len(COLUMN_NAMES) - len(RISING_NAMES)),
}
_RESOURCE_PARAMETERS = ({"learning_rate": 0.15}, {"learning_rate": 0.2})


class Champion(NamedTuple):
    model: Model
    trials: Trials


class Contest(NamedTuple):
    # The new model if it won, else the current one with its trials brought up to date.
    winner: Champion
    published: bool
    score: float
    current_score: float | None
    held_out: int


def is_due(runs_now: int, runs_at_last_training: int) -> bool:
    return runs_now - runs_at_last_training >= min(max(100, runs_at_last_training // 10), 10_000)


def train(examples: Sequence[Example], current: Champion | None, version: int, total_runs: int) -> Contest:
    if len(examples) < MIN_RUNS:
        raise SlurmfitError(f"training needs {MIN_RUNS} finished runs and has {len(examples)}. Run `slurmfit ingest`.")
    data = Dataset(examples)
    split = len(examples) - min(MAX_HELD_OUT, round(HELD_OUT_SHARE * len(examples)))
    candidate = fit_model(data, split, version, total_runs)
    newest = run_trials(candidate, data, slice(split, None))
    if current is None:
        # A first model has no record yet, so one trained on less stands in for it.
        earlier = run_trials(fit_model(data, split // 2, 0, 0), data, slice(split // 2, split))
        return Contest(Champion(candidate, _joined(earlier, newest)), True, log_loss(newest), None, len(newest))
    seen_through = current.model.stored.trained_through
    older = current.trials[current.trials["known_at"] <= seen_through]
    # With its own training data ending in the same second, the current model has not seen the held-out jobs.
    unseen = min(
        data.known_after(seen_through), split if seen_through <= candidate.stored.trained_through else len(examples)
    )
    since = run_trials(current.model, data, slice(unseen, None))
    fair = min(len(since), len(newest))
    score = log_loss(newest[-fair:])
    current_score = log_loss(since[-fair:]) if fair else None
    if current_score is None or score <= current_score:
        trials = _joined(older, since[: len(since) - fair], newest[len(newest) - fair :] if fair else newest)
        return Contest(Champion(candidate, trials), True, score, current_score, fair)
    return Contest(Champion(current.model, _joined(older, since)), False, score, current_score, fair)


def _joined(*parts: Trials) -> Trials:
    return np.concatenate(parts)[-MAX_TRIALS:]


def fit_model(data: Dataset, count: int, version: int, total_runs: int) -> Model:
    with ThreadPoolExecutor(2) as pool:
        fitted = pool.map(partial(_fit_one, data, count), (MEMORY, TIME))
    (memory_trees, memory_weights), (time_trees, time_weights) = fitted
    trained_through = int(data.outcomes["known_at"][count - 1])
    return Model(
        StoredModel(
            version, FORMAT, trained_through, total_runs, memory_trees, time_trees, memory_weights, time_weights
        )
    )


def _fit_one(data: Dataset, count: int, resource: int) -> tuple[str | None, bytes | None]:
    usable = np.flatnonzero(~np.isnan(data.outcomes["need"][:count, resource]))
    if len(usable) < MIN_RUNS // 3:
        return None, None
    inputs, outcomes = data.inputs[usable, resource], data.outcomes[usable]
    rungs = min(RUNGS, max(MIN_RUNGS, ROWS_WANTED // len(usable)))
    x = np.random.default_rng(0).permuted(inputs[:, LADDER], axis=1)[:, :rungs]
    exceeded, known = labels(outcomes, resource, np.exp(x))
    _, family, sizes = np.unique(data.families[usable], return_inverse=True, return_counts=True)
    weights = sizes[family] ** -FAMILY_DAMPING
    if resource == MEMORY:
        weights *= (outcomes["elapsed_s"] + 60) ** DURATION_EMPHASIS
    weights = np.broadcast_to((weights / weights.mean()).astype(np.float32)[:, None], x.shape)[known]
    if not known.any():
        return None, None
    rows, terms = (each[known] for each in rows_and_terms(inputs, x))
    exceeded = exceeded[known]
    coefficients = fit_baseline(terms, exceeded, weights)
    parameters = _PARAMETERS | _RESOURCE_PARAMETERS[resource]
    trees = boost(parameters, TREES, rows, exceeded, weight=weights, init_score=terms @ coefficients)
    return trees, coefficients.astype("<f4").tobytes()
