"""Restates past runs at the size that a job's hints declare, so that every feature and limit follows the hints."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from feature_store.features.size_fits import SizeFit, Trend
from feature_store.features.summaries import Summary

# As a logarithm: far beyond any request, and well within a float.
_LARGEST_GROWTH = 20.0


def at_hinted_size(groups: list[Summary], fit: SizeFit, hints: Collection[float], request: float) -> list[Summary]:
    """Sizes are logarithms. What a group says of failures and of requests stays as it is."""
    if not fit.runs.count:
        return groups
    growth, doubt = growth_at(hints, fit.trends)
    if not any(trend.slope for trend in fit.trends):
        return [_with_uses(group, group, growth, doubt) for group in groups]
    return restated(groups, fit.runs, growth, doubt, request)


def growth_at(hints: Iterable[float], trends: Iterable[Trend]) -> tuple[float, float]:
    """The growth in use from the largest sizes seen to these, and the doubt in it."""
    growth = doubt = 0.0
    for hint, (slope, smallest, largest) in zip(hints, trends, strict=True):
        above, below = max(0, hint - largest), max(0, smallest - hint)
        # Outside the sizes seen, use is never taken to fall. Above them it grows at least in proportion,
        # and the largest use allows for one power more.
        growth += slope * (hint - above + below - largest) + max(slope, 1) * above + max(-slope, 0) * below
        doubt += above
    return min(growth, _LARGEST_GROWTH), min(doubt, _LARGEST_GROWTH)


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
