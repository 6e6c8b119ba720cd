"""Lays out a list of features as arrays. Training, replay and serving all use this.

A job's *inputs* are one row for each resource: its candidate limits, then its features' values.
Its *columns* are what a model reads, with one row for each limit that it is asked about.
"""

from array import array
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from feature_store.features.windows import WINDOW_RUNS
from trainer.features.definitions import FEATURES, KNOWN, Feature, Kind
from trainer.features.job import Group, Job, without_request
from trainer.features.limits import LIMIT_COUNT, candidate_limits

Floats = NDArray[np.float32]

LIMITS = slice(0, LIMIT_COUNT)
# In the order of the inputs, which is that of the evidence in the decision log.
_WIDTHS = {Kind.LEVEL: 1, Kind.CONTEXT: 1, Kind.SAMPLE: WINDOW_RUNS, Kind.MARGIN: 2}
# Newer runs count for more in a sample.
_RECENCY = (0.85 ** np.arange(WINDOW_RUNS)).astype(np.float32)


class FeatureSet:
    def __init__(self, features: Sequence[Feature]) -> None:
        # In the order of the columns. All but the context rise with the limit.
        self.features = sorted(features, key=lambda feature: feature.kind)
        self.names = tuple(feature.name for feature in self.features)
        self.counts = {kind: sum(feature.kind is kind for feature in features) for kind in Kind}
        self.places: dict[str, range] = {}
        self._parts: dict[Kind, slice] = {}
        self.width = LIMIT_COUNT
        for kind, width in _WIDTHS.items():
            start = self.width
            for feature in (each for each in features if each.kind is kind):
                self.places[feature.name] = range(self.width, self.width + width)
                self.width += width
            self._parts[kind] = slice(start, self.width)
        calls = {
            kind: [(each.function, int(each.group or Group.USER)) for each in features if each.kind is kind]
            for kind in Kind
        }
        self._single_calls = calls[Kind.LEVEL] + calls[Kind.CONTEXT]
        self._several_calls = calls[Kind.SAMPLE] + calls[Kind.MARGIN]

    def inputs(self, jobs: Sequence[Job]) -> Floats:
        values: list[float] = []
        for job in map(without_request, jobs):
            groups = job.groups
            values += candidate_limits(job)
            values += [function(groups[group], job) for function, group in self._single_calls]
            for function, group in self._several_calls:
                values += function(groups[group], job)
        return np.ndarray((len(jobs), self.width), np.float32, array("f", values))

    def taken_from(self, wider: "FeatureSet", inputs: Floats) -> Floats:
        """This set's inputs, out of those of a set that has all of its features."""
        return inputs[..., [*range(LIMIT_COUNT), *(place for name in self.places for place in wider.places[name])]]

    def value(self, inputs: Floats, name: str) -> Floats:
        """Of one feature, or NaN if the set lacks it."""
        return inputs[..., self.places[name].start] if name in self.places else inputs[..., 0] * np.nan

    def share_above(self, inputs: Floats, name: str, limits: Floats) -> Floats | None:
        """For one job and resource, the share of a sample that lies above each limit. None if the sample is empty."""
        uses = inputs[self.places[name].start : self.places[name].stop]
        weights = np.isfinite(uses) * _RECENCY
        return (uses > limits[:, None]) @ weights / weights.sum() if weights[0] else None

    def columns(self, inputs: Floats, limits: Floats) -> Floats:
        """For inputs (jobs, width) and log ratios to the request (jobs, limits): (jobs, limits, features)."""
        inputs, limits = inputs[:, None, :], limits[:, :, None]
        levels, context, samples, margins = [inputs[..., part] for part in self._parts.values()]
        samples = samples.reshape(len(inputs), 1, -1, WINDOW_RUNS)
        # Drawn towards a half, so that a few runs never read as certain.
        fitted = ((samples <= limits[..., None]).astype(np.float32) @ _RECENCY + 0.25) / (
            np.isfinite(samples) @ _RECENCY + 0.5
        )
        margins = (limits - margins[..., 0::2]) / margins[..., 1::2]
        return np.concatenate([limits - levels, margins, fitted, context.repeat(limits.shape[1], axis=1)], axis=2)


CURRENT = FeatureSet(FEATURES)


@cache
def feature_set(names: tuple[str, ...]) -> FeatureSet:
    """Raises ValueError for a name that this release does not have."""
    if unknown := [name for name in names if name not in KNOWN]:
        raise ValueError(f"it takes the feature {unknown[0]}, from a newer slurmfit")
    return CURRENT if names == CURRENT.names else FeatureSet([KNOWN[name] for name in names])
