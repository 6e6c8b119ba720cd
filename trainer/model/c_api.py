"""Scores rows through LightGBM's C API, which ships in its Python package.

The package's own `predict` costs more than the trees do, and importing it brings SciPy and pandas into the server.
"""

import ctypes
import os
import weakref
from ctypes import byref, c_int, c_int64, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feature_store.errors import SlurmfitError

# From LightGBM's c_api.h.
RAW_SCORE, CONTRIBUTIONS = 1, 3
_FLOAT64, _ROW_MAJOR, _FIRST_TREE, _ALL_TREES = 1, 1, 0, -1


@cache
def load_library() -> ctypes.CDLL:
    # On a busy host, threads that spin while they wait make everything many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    package = find_spec("lightgbm")
    assert package and package.origin
    try:
        library = ctypes.CDLL(str(Path(package.origin).parent / "lib/lib_lightgbm.so"))
    except OSError as error:
        raise SlurmfitError(f"LightGBM does not load ({error}). Install libgomp: libgomp1 on Debian.") from None
    library.LGBM_GetLastError.restype = ctypes.c_char_p
    return library


class Booster:
    """Raises ValueError for whatever LightGBM refuses."""

    def __init__(self, text: str) -> None:
        self._library, self._handle = load_library(), c_void_p()
        self._check(self._library.LGBM_BoosterLoadModelFromString(text.encode(), byref(c_int()), byref(self._handle)))
        weakref.finalize(self, self._library.LGBM_BoosterFree, self._handle)

    def predict(self, rows: NDArray[Any], kind: int) -> NDArray[np.float64]:
        """A score for each row, or the contributions of its columns and then their base."""
        rows = np.ascontiguousarray(rows, np.float64)
        count, columns = rows.shape
        results = np.empty(count if kind == RAW_SCORE else (count, columns + 1))
        matrix = (c_void_p(rows.ctypes.data), _FLOAT64, count, columns, _ROW_MAJOR)
        options = (kind, _FIRST_TREE, _ALL_TREES, b"num_threads=1")
        output = (byref(c_int64()), c_void_p(results.ctypes.data))
        self._check(self._library.LGBM_BoosterPredictForMat(self._handle, *matrix, *options, *output))
        return results

    def _check(self, status: int) -> None:
        if status:
            raise ValueError(self._library.LGBM_GetLastError().decode())
