"""Trains a candidate, and keeps it only if it does as well as the current model on jobs that neither has seen."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feature_store.errors import SlurmfitError
from feature_store.resource import RESOURCES
from trainer.features.inputs import CURRENT
from trainer.model.model import Model
from trainer.training.dataset import Dataset, labels
from trainer.training.examples import Example, dataset_of
from trainer.training.fitting import MIN_RUNS, fit_model
from trainer.training.held_out import MAX_HELD_OUT, NO_HELD_OUT, HeldOut, TestedModel, forecast_held_out

# The newest jobs are kept from the candidate: this share of the examples, and at most so many.
TEST_SHARE, MAX_TEST_JOBS = 0.1, 200


class Selection(NamedTuple):
    # The candidate if it is published, or else the current model with its held-out forecasts brought up to date.
    chosen: TestedModel
    published: bool
    score: float
    current_score: float | None
    test_jobs: int


def is_due(runs_now: int, runs_at_last_training: int) -> bool:
    return runs_now - runs_at_last_training >= min(max(100, runs_at_last_training // 4), 10_000)


def jobs_to_test(examples: int) -> int:
    return min(MAX_TEST_JOBS, round(TEST_SHARE * examples))


def train(examples: Sequence[Example], current: TestedModel | None, total_runs: int) -> Selection:
    if len(examples) < MIN_RUNS:
        raise SlurmfitError(f"training needs {MIN_RUNS} finished runs and has {len(examples)}. Run `slurmfit ingest`.")
    data, split = dataset_of(examples), len(examples) - jobs_to_test(len(examples))
    return select(data, split, fit_model(data, split, total_runs), current)


def select(data: Dataset, split: int, candidate: Model, current: TestedModel | None) -> Selection:
    """The candidate has seen no example from `split` on."""
    newest = forecast_held_out(candidate, data, slice(split, None))
    # A model that takes a former feature cannot be tested on today's examples.
    if current is None or not set(current.model.features.names) <= set(CURRENT.names):
        # A first model has no record yet, so one trained on less stands in for it.
        older, since = forecast_held_out(fit_model(data, split // 2, 0), data, slice(split // 2, split)), NO_HELD_OUT
    else:
        seen_through = current.model.stored.trained_through
        older, unseen = current.held_out[current.held_out["known_at"] <= seen_through], data.known_after(seen_through)
        # With its own training data ending in the same second, the current model has not seen the newest jobs.
        if seen_through <= candidate.stored.trained_through:
            unseen = min(unseen, split)
        since = forecast_held_out(current.model, data, slice(unseen, None))
    shared = min(len(since), len(newest))
    newest = newest[-shared:]
    score, current_score = _log_loss(newest), _log_loss(since[-shared:]) if shared else None
    if current and current_score is not None and current_score < score:
        model, held_out = current.model, [older, since]
    else:
        model, held_out = candidate, [older, since[: len(since) - shared], newest]
    return Selection(
        chosen=TestedModel(model=model, held_out=np.concatenate(held_out)[-MAX_HELD_OUT:]),
        published=model is candidate,
        score=score,
        current_score=current_score,
        test_jobs=len(newest),
    )


def _log_loss(jobs: HeldOut) -> float:
    """How good the probabilities were, over both resources. Lower is better."""
    losses = []
    for resource in RESOURCES:
        exceeded, known = labels(*(jobs[name][:, resource] for name in ("need", "is_bound", "ladder")))
        chances = jobs["chances"][:, resource].clip(1e-4, 1 - 1e-4)
        if known.any():
            losses.append(-np.log(np.where(exceeded, chances, 1 - chances))[known].mean())
    return float(np.mean(losses))
