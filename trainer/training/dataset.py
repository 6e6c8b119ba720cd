"""A training set: each example's inputs, and a table of what its run showed of its true need."""

from math import nan
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feature_store.records import Run
from feature_store.resource import Resource
from trainer.features.inputs import Floats
from trainer.features.job import UNLIMITED_S
from trainer.model.curve import ROUNDING

# The pairs have a value for each resource. A need or a peak is a multiple of the request, and NaN if unknown.
OUTCOME = np.dtype(
    [
        ("known_at", "<i8"),
        ("need", "<f4", 2),
        # A killed run's need is only a lower bound.
        ("is_bound", "?", 2),
        *((name, "<f4") for name in ("peak", "request_mib", "request_s", "elapsed_s", "nodes", "cpus")),
        ("family", "<i8"),
    ]
)


def outcome_of(run: Run, known_at: int) -> tuple[object, ...]:
    request_mib, request_s = run.requested_memory_mib or nan, run.time_limit_s or UNLIMITED_S
    needs = (run.memory_needed_mib or nan) / request_mib, max(1, run.time_needed_s) / request_s
    # A thinly sampled peak teaches nothing, but a cap below it would still have killed the job.
    peak = (run.memory_needed_mib or run.peak_memory_mib or nan) / request_mib
    bounds = run.out_of_memory, run.timed_out or run.killed_by_cap
    return known_at, needs, bounds, peak, request_mib, request_s, run.elapsed_s, run.nodes, run.cpus, run.family


class Dataset(NamedTuple):
    # Both in the order in which the outcomes became known.
    inputs: Floats
    outcomes: NDArray[Any]

    def need(self, resource: Resource) -> Floats:
        return self.outcomes["need"][:, resource]

    def is_bound(self, resource: Resource) -> NDArray[np.bool_]:
        return self.outcomes["is_bound"][:, resource]

    def known_after(self, time: int) -> int:
        """The index of the first example that became known after this time."""
        return int(self.outcomes["known_at"].searchsorted(time, side="right"))


def family_weights(families: NDArray[Any]) -> NDArray[Any]:
    """Large families are weighted down, since their jobs repeat each other."""
    _, which, sizes = np.unique(families, return_inverse=True, return_counts=True)
    return sizes[which] ** -0.25


def labels(need: Floats, is_bound: NDArray[np.bool_], limits: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each job and limit, whether the run exceeded it, and whether that is known."""
    need, is_bound = need[:, None], is_bound[:, None]
    exceeded = np.where(is_bound, need * ROUNDING >= limits, need > limits * ROUNDING)
    return exceeded, ~np.isnan(need) & (exceeded | ~is_bound)
