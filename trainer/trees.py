"""Grows LightGBM's trees, and scores them through its C API.

The Python package takes a second to import and doubles the cost of scoring a ladder, so only training uses it.
"""

import ctypes
import os
import weakref
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feature_store.errors import SlurmfitError
from trainer.inputs import Floats

_FLOAT32, _ROW_MAJOR, _ALL_TREES = 0, 1, -1
_ROWS_PER_THREAD = 50_000
_RAW_SCORE, _CONTRIBUTIONS = 1, 3


@cache
def library() -> ctypes.CDLL:
    # On a busy host, threads that spin while they wait make training many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    spec = find_spec("lightgbm")
    try:
        loaded = ctypes.CDLL(str(Path(spec.origin if spec and spec.origin else "").parent / "lib" / "lib_lightgbm.so"))
    except OSError as error:
        raise SlurmfitError(f"LightGBM does not load ({error}). Install libgomp: libgomp1 on Debian.") from None
    loaded.LGBM_GetLastError.restype = ctypes.c_char_p
    return loaded


def boost(parameters: dict[str, Any], count: int, rows: Floats, labels: NDArray[Any], **per_row: Any) -> str:
    """Trees in LightGBM's text format. The same rows always give the same trees."""
    library()
    import lightgbm

    # Few threads, since training may share a host with slurmctld.
    threads = min(4, len(os.sched_getaffinity(0)), 1 + len(rows) // _ROWS_PER_THREAD)
    fixed = {"deterministic": True, "force_col_wise": True, "feature_pre_filter": False, "verbose": -1}
    fixed |= {"bin_construct_sample_cnt": 20_000, "num_threads": threads}
    return lightgbm.train(parameters | fixed, lightgbm.Dataset(rows, labels, **per_row), count).model_to_string()


def _check(status: int) -> None:
    if status:
        raise ValueError(library().LGBM_GetLastError().decode(errors="replace").strip())


def _address(array: Any) -> Any:
    return ctypes.byref(ctypes.c_char.from_buffer(array))


class Trees:
    def __init__(self, text: str, columns: int) -> None:
        """Raises ValueError unless the text is a whole model of so many columns."""
        if "\nend of trees" not in text:
            raise ValueError("its trees are cut short")
        # Given the trees' sizes, LightGBM parses them in threads, where an error aborts the process.
        text = "".join(line for line in text.splitlines(keepends=True) if not line.startswith("tree_sizes="))
        self._handle, found = ctypes.c_void_p(), ctypes.c_int()
        _check(
            library().LGBM_BoosterLoadModelFromString(text.encode(), ctypes.byref(found), ctypes.byref(self._handle))
        )
        weakref.finalize(self, library().LGBM_BoosterFree, self._handle)
        _check(library().LGBM_BoosterGetNumFeature(self._handle, ctypes.byref(found)))
        if found.value != columns:
            raise ValueError("it was trained on other features")
        self._predict, self._written = library().LGBM_BoosterPredictForMat, ctypes.byref(ctypes.c_int64())

    def scores(self, rows: Floats) -> NDArray[np.float64]:
        """Raw scores, in one call for all rows. `rows` is C-contiguous, with the columns on its last axis."""
        result = np.empty(rows.shape[:-1])
        self._fill(result, rows, _RAW_SCORE)
        return result

    def contributions(self, row: Floats) -> NDArray[np.float64]:
        result = np.empty(len(row) + 1)
        self._fill(result, row, _CONTRIBUTIONS)
        return result[:-1]

    def _fill(self, result: NDArray[np.float64], rows: Floats, kind: int) -> None:
        source, target = _address(rows), _address(result)
        count, columns = rows.size // rows.shape[-1], rows.shape[-1]
        # One thread: OpenMP's start-up costs more than a ladder does.
        options = (_ROW_MAJOR, kind, 0, _ALL_TREES, b"num_threads=1")
        _check(self._predict(self._handle, source, _FLOAT32, count, columns, *options, self._written, target))
