"""Regression on a regular sparse grid over the unit cube, with the modified linear basis.

A basis function is a product of hat functions of at most three inputs. A hat at the edge of the cube rises towards that
edge instead of falling to zero, so the grid needs no points on the boundary.
"""

from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

# Eight hats along an input at the finest. Ten inputs then make 2,001 functions, and one level more would make 13,441.
LEVEL = 4
# The expected size of a coefficient. The constant and the linear trend are nearly free, so few runs give a plane.
# A smooth function's coefficients fall to a quarter with each level, and those of one with a kink to a half.
CONSTANT_SCALE, TREND_SCALE, LEVEL_DECAY = 100, 10, 0.35
RIDGES = np.logspace(-4, 3, 15)
# A value that is missed by more than so many times the median miss counts for less (Huber's weights).
OUTLIER_FROM = 2

_HATS = [(level, index) for level in range(2, LEVEL + 1) for index in range(1, 2**level, 2)]
_CELLS, _CENTRES = np.array([(2**level, index) for level, index in _HATS], float).T
_LEFT_SLOPES, _RIGHT_SLOPES = np.where(_CENTRES == 1, -1, 1), np.where(_CENTRES == _CELLS - 1, 1, -1)


class GridFit(NamedTuple):
    coefficients: Doubles
    # For each row: its value less the grid's, and how much of the grid's value there is due to that row.
    residuals: Doubles
    leverages: Doubles


@cache
def _functions(dimensions: int) -> tuple[NDArray[np.intp], Doubles]:
    """The three columns of the table in `_basis` that each function multiplies, and each function's scale."""
    factors, scales = [[0] * (LEVEL - 1)], [float(CONSTANT_SCALE)]
    for count in range(1, LEVEL):
        for hats in product(range(len(_HATS)), repeat=count):
            if (depth := sum(_HATS[hat][0] - 1 for hat in hats)) < LEVEL:
                for inputs in combinations(range(dimensions), count):
                    columns = [1 + each * len(_HATS) + hat for each, hat in zip(inputs, hats, strict=True)]
                    factors.append(columns + [0] * (LEVEL - 1 - count))
                    scales.append(LEVEL_DECAY ** (depth - 1))
    return np.array(factors).T.copy(), np.array(scales)


def _basis(points: Doubles) -> Doubles:
    """A row for each point: the grid's functions, then the linear trend."""
    offsets = points[:, :, None] * _CELLS - _CENTRES
    hats = np.maximum(0, 1 + np.minimum(offsets * _LEFT_SLOPES, offsets * _RIGHT_SLOPES))
    table = np.concatenate([np.ones((len(points), 1)), hats.reshape(len(points), -1)], axis=1)
    factors, scales = _functions(points.shape[1])
    return np.concatenate([table.take(factors, axis=1).prod(axis=1) * scales, (points - 0.5) * TREND_SCALE], axis=1)


def grid_values(coefficients: NDArray[np.floating], points: Doubles) -> Doubles:
    values: Doubles = _basis(points) @ coefficients
    return values


def fit_grid(points: Doubles, values: Doubles) -> GridFit:
    basis = _basis(points)
    first = _ridge_fit(basis, values, np.ones(len(values)))
    misses = np.abs(first.residuals / (1 - first.leverages)) + 1e-6
    return _ridge_fit(basis, values, np.minimum(1, OUTLIER_FROM * np.median(misses) / misses))


def _ridge_fit(basis: Doubles, values: Doubles, weights: Doubles) -> GridFit:
    """With the ridge that has the least leave-one-out error. One decomposition serves every ridge."""
    roots, mean = np.sqrt(weights), np.average(values, weights=weights)
    rows, targets = basis * roots[:, None], (values - mean) * roots
    # The same components come from either product, so the smaller is decomposed.
    if rows.shape[0] < rows.shape[1]:
        variances, vectors = np.linalg.eigh(rows @ rows.T)
        components = vectors * np.sqrt(variances.clip(0))
    else:
        variances, vectors = np.linalg.eigh(rows.T @ rows)
        components = rows @ vectors
    shrinkage = 1 / (variances.clip(0)[:, None] + RIDGES)
    residuals = targets[:, None] - components @ (shrinkage * (targets @ components)[:, None])
    leverages = np.square(components) @ shrinkage
    best = np.abs(residuals / (1 - leverages) / roots[:, None]).mean(axis=0).argmin()
    if rows.shape[0] < rows.shape[1]:
        coefficients = rows.T @ vectors @ (shrinkage[:, best] * (targets @ vectors))
    else:
        coefficients = vectors @ (shrinkage[:, best] * (targets @ components))
    coefficients[0] += mean / CONSTANT_SCALE
    return GridFit(coefficients, residuals[:, best] / roots, leverages[:, best])
