"""What a window says of each resource. This is what the store keeps for the server, and what features are made from."""

import struct
from collections.abc import Sequence
from math import inf, isnan, nan

from msgspec import Struct
from msgspec.structs import astuple

from feature_store.features.entries import ENTRY, FAILED, OVERUSED, PROVEN_SHORT, RAISE_FAILED
from feature_store.features.windows import HEADER, PEAKS_IN_PERIOD, WINDOW_RUNS
from feature_store.resource import RESOURCES, Resource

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


# Stored summaries have four bytes that are not used.
_STORED = struct.Struct(f"<16fI5f4x{WINDOW_RUNS}f")


def _packed(summary: Summary) -> bytes:
    return _STORED.pack(*astuple(summary)[:-1], *summary.uses)


NO_SUMMARY = _packed(Summary()) * len(RESOURCES)


def unpack_summaries(stored: bytes) -> list[Summary]:
    """Of one or more groups: for each, its summary of memory and then that of time."""
    return [Summary(*values[:-WINDOW_RUNS], values[-WINDOW_RUNS:]) for values in _STORED.iter_unpack(stored)]  # type: ignore[call-arg]


def summarise(window: bytes) -> bytes:
    _, *peaks = HEADER.unpack_from(window)
    end_times, _, flags, *sizes = zip(*ENTRY.iter_unpack(window[HEADER.size :]), strict=True)
    flags = flags[:WINDOW_RUNS]
    failures = [each & FAILED for each in flags]
    stored = b""
    for resource in RESOURCES:
        uses, requests, needs = sizes[3 * resource : 3 * resource + 3]
        summary = Summary(
            short_need=max((need for need in needs[:LATEST_RUNS] if not isnan(need)), default=nan),
            last_request=requests[0],
            runs=len(flags),
            last_end=end_times[0],
            failed_share=sum(failures) / len(flags),
            last_failed=failures[0],
            overused=len([each for each in flags if each & OVERUSED[resource]]),
            proven_short=len([each for each in flags[:LATEST_RUNS] if each & PROVEN_SHORT[resource]]),
            raise_failed=any([each & RAISE_FAILED[resource] for each in flags]),  # noqa: C419
        )
        _add_uses(summary, resource, uses, requests, peaks)
        stored += _packed(summary)
    return stored


def _add_uses(
    summary: Summary, resource: Resource, uses: Sequence[float], requests: Sequence[float], peaks: list[float]
) -> None:
    known = [(use, use - asked) for use, asked in zip(uses, requests, strict=True) if not isnan(use)][:WINDOW_RUNS]
    if not known:
        return
    uses = [use for use, _ in known]
    ordered, top = sorted(uses), len(uses) - 1
    summary.count, summary.uses = len(uses), uses + [inf] * (WINDOW_RUNS - len(uses))
    summary.last, summary.before_last = uses[0], uses[min(1, top)]
    summary.median, summary.high, summary.max = ordered[top // 2], ordered[(8 * top + 5) // 10], ordered[top]
    summary.long_max = max(summary.max, *peaks[2 * resource :: PEAKS_IN_PERIOD])
    summary.spread, summary.upper_spread = summary.max - ordered[0], summary.max - summary.median
    if ratios := [ratio for _, ratio in known if not isnan(ratio)]:
        summary.last_ratio, summary.mean_ratio, summary.max_ratio = ratios[0], sum(ratios) / len(ratios), max(ratios)
        summary.long_max_ratio = max(summary.max_ratio, *peaks[2 * resource + 1 :: PEAKS_IN_PERIOD])
