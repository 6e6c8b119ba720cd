"""What a family's use of one resource is at any size: a sparse grid, a formula, or a grid times a formula.

This is all that the submit path needs; trainer/training/size_fitting.py makes the models. Uses are logarithms of
seconds, or of MiB per node. A job's *sizes* are its hints in the order of their names, then its CPUs and its nodes.
"""

from collections.abc import Sequence
from enum import StrEnum
from math import asinh, log
from typing import NamedTuple
from zlib import crc32

import msgspec
import numpy as np
from msgspec import Struct

from feature_store.features.families import hint_values
from feature_store.features.summaries import NO_SUMMARY
from feature_store.request import Request
from feature_store.resource import MEMORY, TIME, Resource
from trainer.advice.complexity import Factor, log_work
from trainer.features.sparse_grid import Doubles, grid_values

# Sizes that are this close, as logarithms, count as the same.
SAME_SIZE = 0.02
# The grid spans at least a doubling of each size, so that noise among similar sizes gives no steep slope.
LEAST_SPAN = log(2)
# Beyond the sizes seen, use may grow by one power more than expected; by this much if a formula covers the size.
FORMULA_DOUBT = 0.5
# Far beyond any request, and well within a float.
LARGEST_USE = 25.0
# The direction in which CPUs, and then nodes, may raise the use in proportion.
_COSTLY_DIRECTIONS = {MEMORY: [1, -1], TIME: [-1, 0]}
# Stored models are bound to the grid's basis and to the fields below. A change to either needs another number here.
_KEY_OF_FORMAT = 0x51A3_E0D1_7C9B_2F01


class Method(StrEnum):
    """Evidence stores a method by its place here."""

    MODEL = "model"
    FORMULA = "formula"
    GRID = "grid"
    NORMALISED_GRID = "normalised_grid"


class Basis(NamedTuple):
    """What a forecast of one resource went by."""

    method: Method
    runs: int

    @property
    def words(self) -> str:
        name = {
            Method.MODEL: "the usual model",
            Method.FORMULA: "the family's formula",
            Method.GRID: "a sparse grid",
            Method.NORMALISED_GRID: "a sparse grid times the family's formula",
        }[self.method]
        return f"{name}, on {self.runs} run{'s' * (self.runs != 1)} like it"


class Expected(NamedTuple):
    likely: float
    # The same among the sizes that runs have had. Elsewhere it is higher, by what the runs cannot rule out.
    cautious: float
    # What the largest use may add to that. It is 0 within the range seen.
    doubt: float
    is_outside: bool


class Axis(Struct, frozen=True, array_like=True, gc=False):
    """The range of one size, on its scale."""

    # 0 for a logarithmic scale. Sizes that reach 0 or below have a scale that is linear up to this unit.
    unit: float
    low: float
    high: float


class SizeModel(Struct, frozen=True, kw_only=True, array_like=True, gc=False):
    resource: Resource
    basis: Basis
    names: tuple[str, ...]
    axes: list[Axis]
    # Use = overhead + rate x work, as logarithms, where work is the formula's value. A grid needs neither of the two.
    formula: tuple[Factor, ...]
    overhead: float = -np.inf
    rate: float = 0
    # As float32. The grid's, over the axes along which sizes differ.
    coefficients: bytes = b""
    # As float32. Sizes may vary together, so there is also a range along each principal direction:
    # a row has the direction, and then the lowest and the highest position along it.
    directions: bytes
    # As uint32. The places that runs have had, and how much more the model may miss at any other.
    places: bytes
    new_place_error: float

    def expected(self, job: Request) -> Expected | None:
        """None for a job with other hints, or with one that has no logarithm where the model needs it."""
        hints = hint_values(job.size_hints)
        if tuple(hints) != self.names:
            return None
        sizes = [*hints.values(), max(1, job.cpus), max(1, job.nodes)]
        position = position_of(sizes, [axis.unit for axis in self.axes])
        if position is None or (by_formula := self._by_formula(sizes)) is None:
            return None
        nearest = [min(max(each, axis.low), axis.high) for each, axis in zip(position, self.axes, strict=True)]
        beyond = {at: each - nearest[at] for at, each in enumerate(position) if each != nearest[at]}
        by_grid, rises = self._by_grid(nearest, beyond)
        likely = cautious = by_formula + by_grid + sum(rises.values())
        doubt = 0.0
        if beyond:
            least_growth, doubt = self._allowance(beyond, rises)
            at_edge = [
                _size_at(nearest[at], self.axes[at].unit) if at in beyond else each for at, each in enumerate(sizes)
            ]
            cautious = max(likely, (self._by_formula(at_edge) or 0) + by_grid + least_growth)
        if place_of(position) not in np.frombuffer(self.places, "<u4"):
            cautious += self.new_place_error + self._distance_from_runs(nearest)
        likely, cautious, doubt = (min(max(0, each), LARGEST_USE) for each in (likely, cautious, doubt))
        return Expected(likely=likely, cautious=cautious, doubt=doubt, is_outside=bool(beyond))

    def _by_formula(self, sizes: Sequence[float]) -> float | None:
        work = work_of(self.formula, self.names, sizes)
        return None if work is None else float(np.logaddexp(self.overhead, self.rate + work))

    def _by_grid(self, nearest: list[float], beyond: dict[int, float]) -> tuple[float, dict[int, float]]:
        """The grid's value, and the rise along each axis that the job is beyond, at the slope of its outer half."""
        if not self.coefficients:
            return 0, {}
        positions = np.array([nearest] * (1 + len(beyond)))
        for row, at in enumerate(beyond, start=1):
            positions[row, at] = (self.axes[at].low + self.axes[at].high) / 2
        value, *inner = grid_values(np.frombuffer(self.coefficients, "<f4"), in_cube(positions, self.axes)).tolist()
        return value, {
            at: (value - middle) * abs(distance) * 2 / max(LEAST_SPAN, self.axes[at].high - self.axes[at].low)
            for (at, distance), middle in zip(beyond.items(), inner, strict=True)
        }

    def _allowance(self, beyond: dict[int, float], rises: dict[int, float]) -> tuple[float, float]:
        """The least growth to allow for beyond the range seen, and the doubt. Use is never taken to fall there."""
        names = [*self.names, "cpus", "nodes"]
        costly = [1] * len(self.names) + _COSTLY_DIRECTIONS[self.resource]
        powers = {factor.name: factor.power for factor in self.formula}
        growth = doubt = 0.0
        for at, distance in beyond.items():
            rise = max(0, rises.get(at, 0))
            if names[at] in powers:
                may_grow = max(distance * powers[names[at]], distance * costly[at]) > 0
                doubt += FORMULA_DOUBT * abs(distance) * may_grow
            elif rise or distance * costly[at] > 0:
                growth += max(rise, distance * costly[at])
                doubt += abs(distance) * (at < len(self.names))
        return growth, doubt

    def _distance_from_runs(self, nearest: list[float]) -> float:
        rows = np.frombuffer(self.directions, "<f4").reshape(-1, len(nearest) + 2)
        along = rows[:, :-2] @ nearest
        return float(np.maximum(rows[:, -2] - along, along - rows[:, -1]).max(initial=0))


def position_of(sizes: Sequence[float], units: Sequence[float]) -> list[float] | None:
    if any(size <= 0 and not unit for size, unit in zip(sizes, units, strict=True)):
        return None
    return [asinh(size / unit) if unit else log(size) for size, unit in zip(sizes, units, strict=True)]


def _size_at(position: float, unit: float) -> float:
    return float(unit * np.sinh(position) if unit else np.exp(position))


def place_of(position: Sequence[float]) -> int:
    """Equal for jobs of the same sizes."""
    return crc32(repr([round(each / SAME_SIZE) for each in position]).encode())


def work_of(formula: tuple[Factor, ...], names: Sequence[str], sizes: Sequence[float]) -> float | None:
    return log_work(formula, dict(zip((*names, "cpus", "nodes"), sizes, strict=True)))


def in_cube(positions: Doubles, axes: Sequence[Axis]) -> Doubles:
    varied = [at for at, axis in enumerate(axes) if axis.high > axis.low]
    middles = [(axes[at].low + axes[at].high) / 2 for at in varied]
    spans = [max(LEAST_SPAN, axes[at].high - axes[at].low) for at in varied]
    points: Doubles = (positions[:, varied] - middles) / spans + 0.5
    return points


class ProvenModel(Struct, frozen=True, array_like=True, gc=False):
    """A model that caps may use."""

    model: SizeModel
    # The stored summary of the latest runs, in which each run's use is its error: how far it lay above the model.
    errors: bytes
    # When the last of the family's hinted runs ended, as far as this record knows.
    last_end: int


_DECODER = msgspec.msgpack.Decoder(list[ProvenModel])


def size_models_key(family: int) -> int:
    """Where a family's proven models are kept among the summaries."""
    return family ^ _KEY_OF_FORMAT


def pack_models(models: list[ProvenModel]) -> bytes:
    return msgspec.msgpack.encode(models)


def unpack_models(stored: bytes) -> list[ProvenModel]:
    return [] if stored in (b"", NO_SUMMARY) else _DECODER.decode(stored)
