"""Grows and loads LightGBM's trees, always on one thread, since the host may be running slurmctld."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.model.c_api import CONTRIBUTIONS, RAW_SCORE, Booster, load_library


def boost(
    parameters: dict[str, Any], count: int, rows: Any, labels: Any, names: Sequence[str] = (), **per_row: Any
) -> str:
    """Trees in LightGBM's text format, which names their features. The same rows always give the same trees."""
    load_library()
    import lightgbm

    fixed = {"deterministic": True, "force_col_wise": True, "feature_pre_filter": False, "verbose": -1}
    fixed |= {"bin_construct_sample_cnt": 20_000, "num_threads": 1}
    data = lightgbm.Dataset(rows, labels, feature_name=list(names) or "auto", **per_row)
    return str(lightgbm.train(fixed | parameters, data, count).model_to_string())


class Trees:
    def __init__(self, text: str) -> None:
        """Raises ValueError unless the text is a whole model."""
        if not _is_sound(text):
            raise ValueError("its trees are damaged")
        self._booster = Booster(text)
        self.feature_names = tuple(text.partition("\nfeature_names=")[2].partition("\n")[0].split())

    def scores(self, rows: Any) -> NDArray[np.float64]:
        """A raw score for each row."""
        return self._booster.predict(rows, RAW_SCORE)

    def contributions(self, row: NDArray[Any]) -> NDArray[np.float64]:
        return self._booster.predict(row[None], CONTRIBUTIONS)[0, :-1]


def _is_sound(text: str) -> bool:
    """LightGBM follows a model's sizes and indexes unchecked, so a damaged one would crash the server."""

    def numbers(name: str, part: str) -> list[float]:
        return [float(word) for line in re.findall(rf"\n{name}=(.*)", part) for word in line.split()]

    body, ending, _ = text.partition("end of trees")
    header, *trees = re.split(r"(?=Tree=)", body)
    last_column = max(numbers("max_feature_idx", header), default=-1)
    return (
        bool(ending and last_column >= 0)
        # Scores are written to an array with one place for each row.
        and numbers("num_(?:class|tree_per_iteration)", header) == [1, 1]
        and numbers("tree_sizes", header) == [len(tree) for tree in trees]
        and all(
            np.isfinite(leaves := numbers("leaf_value", tree)).all()
            and all(column.is_integer() and 0 <= column <= last_column for column in numbers("split_feature", tree))
            # Every node but the root, and every leaf, is the child of one node. Leaves are negative.
            and sorted(numbers("(?:left|right)_child", tree))
            == ([*range(-len(leaves), 0), *range(1, len(leaves) - 1)] if len(leaves) > 1 else [])
            for tree in trees
        )
    )
