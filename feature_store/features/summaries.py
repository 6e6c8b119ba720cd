"""What a window says of each resource. This is what the store keeps for the server, and what features are made from."""

import struct
from collections.abc import Sequence
from math import inf, nan
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from feature_store.features.entries import ENTRY, ENTRY_FIELDS, FAILED, OVERUSED, PROVEN_SHORT, RAISE_FAILED
from feature_store.features.windows import HEADER, PERIODS, WINDOW_RUNS
from feature_store.resource import RESOURCES

LATEST_RUNS = 4


class Summary(Struct, gc=False):
    """One resource of one group. Sizes are logarithms, as in entries. The fields are stored in this order."""

    last: float = nan
    before_last: float = nan
    median: float = nan
    # The 80th percentile.
    high: float = nan
    max: float = nan
    # Over two months.
    long_max: float = nan
    # What a raise would have to give the latest few runs.
    short_need: float = nan
    # Of each run's use to its own request.
    last_ratio: float = nan
    mean_ratio: float = nan
    max_ratio: float = nan
    long_max_ratio: float = nan
    # From the smallest use to the largest, and from the median to the largest.
    spread: float = nan
    upper_spread: float = nan
    last_request: float = nan
    # Runs whose use is known, and all runs.
    count: float = 0
    runs: float = 0
    last_end: int = 0
    failed_share: float = nan
    last_failed: float = 0
    # Runs that used more than they asked for; and those, of the latest few, that Slurm proved short.
    overused: float = 0
    proven_short: float = 0
    raise_failed: float = 0
    # Newest first, padded with infinity.
    uses: Sequence[float] = (inf,) * WINDOW_RUNS


_FIELDS = Summary.__struct_fields__[:-1]
# One layout, for reading one summary and for writing many. It has four bytes that are not used.
_STORED = struct.Struct(f"<16fI5f4x{WINDOW_RUNS}f")
_RECORD = np.dtype(
    [*((name, "<u4" if name == "last_end" else "<f4") for name in _FIELDS), ("", "V4"), ("uses", "<f4", WINDOW_RUNS)]
)
NO_SUMMARY = _STORED.pack(*astuple(Summary())[:-1], *Summary().uses) * len(RESOURCES)

# The longest window, to which each is padded.
_WINDOW = np.dtype(
    [("period", ">u4"), ("peaks", ">f4", (PERIODS, len(RESOURCES), 2)), ("entries", ENTRY_FIELDS, 2 * WINDOW_RUNS)]
)
_PADDING = ENTRY.pack(0, 0, 0, *[nan] * 6) * 2 * WINDOW_RUNS
_FLAGS = np.array([(FAILED, FAILED), OVERUSED, PROVEN_SHORT, RAISE_FAILED], np.uint8)


def unpack_summaries(stored: bytes) -> list[Summary]:
    """Of one or more groups: for each, its summary of memory and then that of time."""
    return [Summary(*values[:-WINDOW_RUNS], values[-WINDOW_RUNS:]) for values in _STORED.iter_unpack(stored)]  # type: ignore[call-arg]


def summarise(windows: Sequence[bytes]) -> list[bytes]:
    """Many take little longer than one. The arrays' axes are the window, the resource and the run."""
    padded = np.frombuffer(b"".join([window + _PADDING[len(window) - HEADER.size :] for window in windows]), _WINDOW)
    entries, records = padded["entries"], np.zeros((len(windows), len(RESOURCES)), _RECORD)
    uses, requests, needs = entries["sizes"].transpose(3, 0, 2, 1).astype(float, order="C")
    failed, overused, proven_short, raise_failed = (
        entries["flags"][:, None, :WINDOW_RUNS] & _FLAGS[:, None, :, None] > 0
    )
    runs = np.minimum(WINDOW_RUNS, [(len(window) - HEADER.size) // ENTRY.size for window in windows])[:, None]
    figures = _figures_of_use(uses, requests, padded["peaks"].max(axis=1)) | {
        "short_need": np.fmax.reduce(needs[..., :LATEST_RUNS], axis=-1),
        "last_request": requests[..., 0],
        "runs": runs,
        "last_end": entries["end_time"][:, :1],
        "failed_share": failed.sum(axis=-1) / runs,
        "last_failed": failed[..., 0],
        "overused": overused.sum(axis=-1),
        "proven_short": proven_short[..., :LATEST_RUNS].sum(axis=-1),
        "raise_failed": raise_failed.any(axis=-1),
    }
    for name, values in figures.items():
        records[name] = values
    return list(records.view(f"V{len(NO_SUMMARY)}").ravel().tolist())


def _figures_of_use(uses: NDArray[Any], requests: NDArray[Any], peaks: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Of the latest runs whose use is known. With none, the sizes are NaN."""
    window, resource = np.arange(len(uses))[:, None], np.arange(len(RESOURCES))
    known_first = window[..., None], resource[..., None], np.isnan(uses).argsort(kind="stable")[..., :WINDOW_RUNS]
    uses, ratios = uses[known_first], (uses - requests)[known_first]
    count, has_ratio, ordered = np.isfinite(uses).sum(axis=-1), np.isfinite(ratios), np.sort(uses)
    top, max_ratio = np.maximum(count - 1, 0), np.fmax.reduce(ratios, axis=-1)
    median, high, largest = ordered[window, resource, [top // 2, (8 * top + 5) // 10, top]]
    ratio_count = has_ratio.sum(axis=-1)
    return {
        "count": count,
        "uses": np.fmin(uses, inf),
        "last": uses[..., 0],
        "before_last": uses[window, resource, np.minimum(top, 1)],
        "median": median,
        "high": high,
        "max": largest,
        "long_max": np.maximum(largest, peaks[..., 0]),
        "spread": largest - ordered[..., 0],
        "upper_spread": largest - median,
        "last_ratio": ratios[window, resource, has_ratio.argmax(axis=-1)],
        "mean_ratio": ratios.sum(axis=-1, where=has_ratio) / np.where(ratio_count, ratio_count, nan),
        "max_ratio": max_ratio,
        "long_max_ratio": np.maximum(max_ratio, peaks[..., 1]),
    }
