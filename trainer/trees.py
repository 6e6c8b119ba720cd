"""Grows LightGBM's trees, and lays them out for _scoring.c.

The Python package takes a second to import and scores a ladder one row at a time, so only training and explain use it.
"""

import os
from collections import defaultdict
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feature_store.errors import SlurmfitError
from trainer import _scoring
from trainer.inputs import Floats

_NODE = np.dtype([("column", "<i2"), ("missing_goes_left", "<i2"), ("threshold", "<f4"), ("children", "<i4", 2)])
# In a split's decision_type. Where training saw no missing value, LightGBM reads one as zero.
_DEFAULT_LEFT, _SAW_MISSING = 2, 8


def load_lightgbm() -> ModuleType:
    # On a busy host, threads that spin while they wait make training many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    try:
        import lightgbm
    except OSError as error:
        raise SlurmfitError(f"LightGBM does not load ({error}). Install libgomp: libgomp1 on Debian.") from None
    return lightgbm


def boost(parameters: dict[str, Any], count: int, rows: Floats, labels: NDArray[Any], **per_row: Any) -> str:
    """Trees in LightGBM's text format. The same rows always give the same trees."""
    lightgbm = load_lightgbm()
    # One thread, since training may share a host with slurmctld.
    fixed = {"deterministic": True, "force_col_wise": True, "feature_pre_filter": False, "verbose": -1}
    fixed |= {"bin_construct_sample_cnt": 20_000, "num_threads": 1}
    return str(lightgbm.train(parameters | fixed, lightgbm.Dataset(rows, labels, **per_row), count).model_to_string())


class Trees:
    def __init__(self, text: str, columns: int) -> None:
        """Raises ValueError unless the text is a whole model of so many columns."""
        if "\nend of trees" not in text:
            raise ValueError("its trees are cut short")
        if f"\nmax_feature_idx={columns - 1}\n" not in text:
            raise ValueError("it was trained on other features")
        self._text, self._columns = text, columns
        self.layout = _laid_out(text, columns)

    def scores(self, rows: Floats) -> Floats:
        """A raw score for each row."""
        return np.frombuffer(_scoring.scores(np.ascontiguousarray(rows, np.float32), self._columns, *self.layout), "f")

    def contributions(self, row: Floats) -> NDArray[np.float64]:
        booster = load_lightgbm().Booster(model_str=self._text)
        return np.array(booster.predict(row[None], pred_contrib=True, num_threads=1)[0, :-1])


def _laid_out(text: str, columns: int) -> tuple[bytes, bytes, bytes]:
    """The nodes, leaves and roots of all trees, with every index checked, since C follows them blindly."""

    lines: defaultdict[str, list[str]] = defaultdict(list)
    for name, _, values in (line.partition("=") for line in text.splitlines()):
        lines[name].append(values)

    def numbers(name: str) -> NDArray[np.float64]:
        return np.array(" ".join(lines[name]).split(), float)

    sizes, leaves = numbers("num_leaves").astype(int), numbers("leaf_value")
    splits = [numbers(name) for name in ("split_feature", "threshold", "decision_type", "left_child", "right_child")]
    whole = len(leaves) == sizes.sum() and all(len(each) == len(leaves) - len(sizes) for each in splits)
    if not (whole and (sizes >= 1).all() and np.isfinite(leaves).all()):
        raise ValueError("its trees are damaged")
    column, threshold, kinds, *sides = splits
    kind, children = kinds.astype(int), np.stack(sides, axis=1).astype(int)
    first_leaf = sizes.cumsum() - sizes
    first_node, tree = first_leaf - np.arange(len(sizes)), np.arange(len(sizes)).repeat(sizes - 1)
    children = np.where(children < 0, children - first_leaf[tree, None], children + first_node[tree, None])
    leads_on = (children > np.arange(len(tree))[:, None]) & (children < len(tree))
    known = (column >= 0) & (column < columns)
    if not (np.where(children < 0, ~children < len(leaves), leads_on).all() and known.all()):
        raise ValueError("its trees are damaged")

    nodes = np.zeros(len(tree), _NODE)
    nodes["column"], nodes["children"] = column, children
    nodes["missing_goes_left"] = np.where(kind & _SAW_MISSING, kind & _DEFAULT_LEFT, threshold >= 0)
    # Rounding down keeps every comparison with a float32 as it was.
    rounded = threshold.clip(-3e38, 3e38).astype(np.float32)
    nodes["threshold"] = np.where(rounded > threshold, np.nextafter(rounded, -np.inf), rounded)
    roots = np.where(sizes > 1, first_node, ~first_leaf)
    return nodes.tobytes(), leaves.astype("<f4").tobytes(), roots.astype("<i4").tobytes()
