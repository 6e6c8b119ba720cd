"""Restates past runs at the size that a job's hints declare, so that every feature and limit follows the hints.

Sizes are logarithms. What a group says of failures and of requests stays as it is.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from feature_store.features.sizes_seen import SizesSeen
from feature_store.features.summaries import Summary

# As a logarithm: far beyond any request, and well within a float.
_LARGEST_GROWTH = 20.0


def beyond_sizes_seen(groups: list[Summary], seen: SizesSeen, hints: Iterable[float]) -> list[Summary]:
    """Without a size model. Use grows in proportion above the sizes seen, and the largest use by one power more."""
    if not seen.runs.count:
        return groups
    growth = min(_LARGEST_GROWTH, sum(max(0, hint - most) for hint, most in zip(hints, seen.largest, strict=True)))
    return [_with_uses(group, group, growth, doubt=growth) for group in groups]


def restated(groups: list[Summary], runs: Summary, growth: float, doubt: float, request: float) -> list[Summary]:
    """Each group that has runs takes the uses of these runs plus the growth. The largest use also takes the doubt."""
    runs = replace(
        runs,
        last_ratio=runs.last - request,
        mean_ratio=runs.median - request,
        max_ratio=runs.max - request,
        long_max_ratio=runs.long_max - request,
    )
    return [_with_uses(group, runs, growth, doubt) if group.count else group for group in groups]


def _with_uses(group: Summary, runs: Summary, growth: float, doubt: float) -> Summary:
    usual = ("last", "before_last", "median", "high", "last_ratio", "mean_ratio")
    largest = ("max", "long_max", "max_ratio", "long_max_ratio")
    return replace(
        group,
        **{name: getattr(runs, name) + growth for name in usual},
        **{name: getattr(runs, name) + growth + doubt for name in largest},
        spread=runs.spread + doubt,
        upper_spread=runs.upper_spread + doubt,
        count=min(group.count, runs.count),
        uses=[use + growth for use in runs.uses],
    )
