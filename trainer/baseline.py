"""A logistic regression from which the trees start.

Trees alone are steps with ragged tails, and caps are chosen in the tails. This gives them a smooth curve to
correct, which matters most where a site has little history.
"""

import numpy as np
from numpy.typing import NDArray

from feature_store.families import KEY_NAMES
from trainer.inputs import RISING_NAMES, Floats

RIDGE = 300
# With few rows a fixed penalty would drown the data.
RIDGE_PER_ROW = 0.01
NEWTON_STEPS = 8
_RISING = len(RISING_NAMES)
_DISTANCES = _RISING - len(KEY_NAMES)
# The model column that each term comes from. The last term is the intercept.
TERM_COLUMNS = [*range(_DISTANCES), *range(_RISING)]


def terms_of(rows: Floats) -> Floats:
    """Each distance on a fine and on a coarse scale, and the log odds of each share."""
    terms = np.empty((*rows.shape[:-1], len(TERM_COLUMNS) + 1), np.float32)
    distances, shares = rows[..., :_DISTANCES], rows[..., _DISTANCES:_RISING]
    known = np.where(np.isnan(distances), np.float32(0), distances)
    np.tanh(known * np.float32(3), out=terms[..., :_DISTANCES])
    np.multiply(np.tanh(known * np.float32(1 / 3)), np.float32(1.5), out=terms[..., _DISTANCES : 2 * _DISTANCES])
    np.arctanh(shares + shares - np.float32(1), out=terms[..., 2 * _DISTANCES : -1])
    terms[..., -1] = 1
    return terms


def fit_baseline(terms: Floats, exceeded: NDArray[np.bool_], weights: Floats) -> Floats:
    ridge = min(RIDGE, RIDGE_PER_ROW * len(terms))
    coefficients = np.zeros(terms.shape[1], np.float32)
    for _ in range(NEWTON_STEPS):
        chance = sigmoid(terms @ coefficients)
        scaled = terms * np.sqrt(weights * chance * (1 - chance))[:, None]
        hessian = (scaled.T @ scaled).astype(np.float64) + ridge * np.eye(len(coefficients))
        gradient = terms.T @ (weights * (chance - exceeded)) + ridge * coefficients
        coefficients -= np.linalg.solve(hessian, gradient).astype(np.float32)
    return coefficients


def sigmoid(log_odds: Floats) -> Floats:
    result: Floats = np.tanh(log_odds * np.float32(0.5)) * np.float32(0.5) + np.float32(0.5)
    return result
