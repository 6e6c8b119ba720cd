"""A job's series, in bounded space however long it runs."""

from array import array
from math import ceil

from feature_store.node_report import MAX_POINTS, Series, Track

# Below every real value, so that `max` passes it over.
_UNKNOWN = -1.0


class _Points:
    def __init__(self) -> None:
        self.highs = array("d")
        self.total = self.known_s = 0.0


class Timeline:
    def __init__(self) -> None:
        self.step_s = 1
        self._series: dict[Series, _Points] = {}

    def add(self, series: Series, value: float | None, from_s: float, to_s: float, high: float = 0) -> None:
        """`value` stands for that span of the job's life. `high` is one that it passed through, at an unknown time."""
        if value is None or not 0 <= from_s < to_s:
            return
        while to_s > self.step_s * MAX_POINTS:
            self._halve()
        points = self._series.get(series) or self._series.setdefault(series, _Points())
        points.total += value * (to_s - from_s)
        points.known_s += to_s - from_s
        highs, high, end = points.highs, max(value, high), ceil(to_s / self.step_s)
        highs.extend([_UNKNOWN] * (end - len(highs)))
        for index in range(int(from_s / self.step_s), end):
            if high > highs[index]:
                highs[index] = high

    def _halve(self) -> None:
        self.step_s *= 2
        for points in self._series.values():
            points.highs = array("d", (max(points.highs[at : at + 2]) for at in range(0, len(points.highs), 2)))

    def tracks(self) -> dict[str, Track]:
        """Points have three digits, which keeps the longest report within one request."""
        return {
            series: Track(
                highs=[None if high == _UNKNOWN else float(f"{high:.3g}") for high in points.highs],
                mean=points.total / points.known_s,
                known_s=points.known_s,
            )
            for series, points in self._series.items()
        }
