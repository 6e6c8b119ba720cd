"""Examples as arrays, with what each run shows of its true need."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feature_store.records import Run
from trainer.inputs import UNLIMITED_S, Floats
from trainer.timeline import Example

# `need` is a multiple of the request for memory and for time, NaN if unknown. A killed run's is a lower bound.
OUTCOME = np.dtype(
    [
        ("known_at", "<i8"),
        ("need", "<f4", 2),
        ("is_bound", "?", 2),
        ("peak", "<f4"),
        ("request_mib", "<f4"),
        ("request_s", "<f4"),
        ("elapsed_s", "<f4"),
        ("nodes", "<f4"),
        ("cpus", "<f4"),
    ]
)
Outcomes = NDArray[Any]
# Rungs and needs are float32, so a need that equals a rung may read a little above or below it.
ROUNDING = 1.0001


def _outcome(run: Run, known_at: int) -> tuple[Any, ...]:
    request_mib, request_s = run.requested_memory_mib or np.nan, run.time_limit_s or UNLIMITED_S
    need = ((run.memory_needed_mib or np.nan) / request_mib, max(1, run.time_needed_s) / request_s)
    # A thinly sampled peak teaches nothing, but a cap below it would still have killed the job.
    peak = (run.memory_needed_mib or run.peak_memory_mib or np.nan) / request_mib
    is_bound = (run.out_of_memory, run.timed_out or run.killed_by_cap)
    return known_at, need, is_bound, peak, request_mib, request_s, run.elapsed_s, run.nodes, run.cpus


class Dataset:
    def __init__(self, examples: Sequence[Example]) -> None:
        self.inputs: Floats = np.stack([example.inputs for example in examples])
        self.outcomes: Outcomes = np.array([_outcome(example.run, example.known_at) for example in examples], OUTCOME)
        self.families = np.array([example.run.family for example in examples])

    def known_after(self, time: int) -> int:
        """The index of the first example that became known after this time."""
        return int(np.searchsorted(self.outcomes["known_at"], time, side="right"))


def labels(outcomes: Outcomes, resource: int, ladder: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each rung, whether the run exceeded it, and whether that is known."""
    need, is_bound = outcomes["need"][:, resource, None], outcomes["is_bound"][:, resource, None]
    exceeded = np.where(is_bound, need * ROUNDING >= ladder, need > ladder * ROUNDING)
    return exceeded, ~np.isnan(need) & (exceeded | ~is_bound)
