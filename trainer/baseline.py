"""A logistic regression from which the trees start.

Trees alone are steps with ragged tails, and caps are chosen in the tails. This gives them a smooth curve to
correct, which matters most where a site has little history.
"""

import numpy as np
from numpy.typing import NDArray

from feature_store.families import KEY_NAMES
from trainer import _scoring
from trainer.inputs import RISING_NAMES, Floats

RIDGE = 300
# With few rows a fixed penalty would drown the data.
RIDGE_PER_ROW = 0.01
NEWTON_STEPS = 8
_RISING = len(RISING_NAMES)
_DISTANCES = _RISING - len(KEY_NAMES)
# The model column that each term comes from. The last term is the intercept.
TERM_COLUMNS = [*range(_DISTANCES), *range(_RISING)]


def rows_and_terms(inputs: Floats, x: Floats) -> tuple[Floats, Floats]:
    """For inputs (n, width) and values of x (n, rungs), what the trees and the baseline read: (n, rungs, columns)."""
    rows, terms = _scoring.rows_and_terms(np.ascontiguousarray(inputs), np.ascontiguousarray(x), x.shape[1])
    return np.frombuffer(rows, "f").reshape(*x.shape, -1), np.frombuffer(terms, "f").reshape(*x.shape, -1)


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
