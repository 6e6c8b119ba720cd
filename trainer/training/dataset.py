"""A training set: each example's inputs, and a table of what its run showed of its true need."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from feature_store.resource import Resource
from trainer.features.inputs import Floats
from trainer.features.job import UNLIMITED_S
from trainer.model.curve import ROUNDING
from trainer.training.timeline import Example

_OF_RUN = (
    "family nodes cpus elapsed_s requested_memory_mib time_limit_s peak_memory_mib memory_needed_mib time_needed_s "
    "out_of_memory timed_out killed_by_cap"
).split()


class Dataset:
    def __init__(self, examples: Sequence[Example]) -> None:
        self.inputs: Floats = np.stack([example.inputs for example in examples])
        runs = pd.DataFrame({name: [getattr(each.run, name) for each in examples] for name in _OF_RUN})
        request_mib, needed_mib = runs.requested_memory_mib.astype(float), runs.memory_needed_mib.astype(float)
        request_s = runs.time_limit_s.astype(float).fillna(UNLIMITED_S)
        # A need is a multiple of the request, NaN if unknown. A killed run's is only a lower bound.
        self.outcomes = runs[["family", "nodes", "cpus", "elapsed_s"]].assign(
            known_at=[example.known_at for example in examples],
            request_mib=request_mib,
            request_s=request_s,
            memory_need=needed_mib / request_mib,
            time_need=runs.time_needed_s.clip(lower=1) / request_s,
            memory_is_bound=runs.out_of_memory,
            time_is_bound=runs.timed_out | runs.killed_by_cap,
            # A thinly sampled peak teaches nothing, but a cap below it would still have killed the job.
            peak=needed_mib.fillna(runs.peak_memory_mib.astype(float)) / request_mib,
        )

    def need(self, resource: Resource) -> Floats:
        return self.outcomes[f"{resource}_need"].to_numpy(np.float32)

    def is_bound(self, resource: Resource) -> NDArray[np.bool_]:
        return self.outcomes[f"{resource}_is_bound"].to_numpy(bool)

    def known_after(self, time: int) -> int:
        """The index of the first example that became known after this time."""
        return int(self.outcomes.known_at.searchsorted(time, side="right"))


def labels(need: Floats, is_bound: NDArray[np.bool_], limits: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each job and limit, whether the run exceeded it, and whether that is known."""
    need, is_bound = need[:, None], is_bound[:, None]
    exceeded = np.where(is_bound, need * ROUNDING >= limits, need > limits * ROUNDING)
    return exceeded, ~np.isnan(need) & (exceeded | ~is_bound)
