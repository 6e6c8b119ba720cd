"""A logistic regression from which the trees start.

Trees alone are steps with ragged tails, and caps are chosen in the tails. This gives them a smooth curve to
correct, which matters most where a site has little history.
"""

import numpy as np
from numpy.typing import NDArray

from trainer.features.definitions import Kind
from trainer.features.inputs import FeatureSet, Floats

# It follows the rows' weight, since a fixed penalty would drown a few rows.
RIDGE_PER_WEIGHT = 0.005
NEWTON_STEPS = 8


def term_columns(features: FeatureSet) -> list[int]:
    """The column that each term comes from. The intercept follows these."""
    distances = features.counts[Kind.LEVEL] + features.counts[Kind.MARGIN]
    return [*range(distances), *range(distances + features.counts[Kind.SAMPLE])]


def terms_of(features: FeatureSet, columns: Floats) -> Floats:
    """Each distance from a size on a fine and on a coarse scale, half the log odds of each share, and 1."""
    count = features.counts[Kind.LEVEL] + features.counts[Kind.MARGIN]
    distances, shares = columns[..., :count].copy(), columns[..., count : count + features.counts[Kind.SAMPLE]]
    distances[np.isnan(distances)] = 0
    fine, coarse = _squashed(np.multiply.outer(np.array([3, 1 / 3], np.float32), distances))
    intercept = np.ones((*columns.shape[:-1], 1), np.float32)
    return np.concatenate([fine, 1.5 * coarse, np.arctanh(2 * shares - 1), intercept], axis=-1)


def _squashed(values: Floats) -> Floats:
    """Close to tanh. Stored models were fitted to this very curve."""
    values = values.clip(-3, 3)
    squares = values * values
    squashed: Floats = values * (27 + squares) / (27 + 9 * squares)
    return squashed


def fit_baseline(terms: Floats, exceeded: NDArray[np.bool_], weights: Floats) -> Floats:
    ridge = RIDGE_PER_WEIGHT * float(weights.sum())
    coefficients = np.zeros(terms.shape[1], np.float32)
    for _ in range(NEWTON_STEPS):
        chance = sigmoid(terms @ coefficients)
        scaled = terms * np.sqrt(weights * chance * (1 - chance))[:, None]
        hessian = (scaled.T @ scaled).astype(np.float64) + ridge * np.eye(len(coefficients))
        gradient = terms.T @ (weights * (chance - exceeded)) + ridge * coefficients
        coefficients -= np.linalg.solve(hessian, gradient).astype(np.float32)
    return coefficients


def sigmoid(log_odds: Floats) -> Floats:
    result: Floats = np.tanh(log_odds * 0.5) * 0.5 + 0.5
    return result
