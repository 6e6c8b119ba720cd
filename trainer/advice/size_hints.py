"""Predicts use from the sizes that a job declares, so that it can reach beyond any input seen so far."""

from collections.abc import Callable, Sequence

import numpy as np

from feature_store.records import Run, Submission
from feature_store.units import parse_tres
from trainer.advice.complexity import log_work, parse_complexity
from trainer.advice.estimates import Estimate

HINTED_RUNS, MIN_HINTED_RUNS = 500, 5
SAFE_MARGIN = 1.1


def estimate_from_hints(
    formula: str | None, job: Submission, hints: str, past: Sequence[Run], use_of: Callable[[Run], float | None]
) -> Estimate | None:
    """Learns use = overhead + rate x work from the family's completed runs, where work is the formula's value."""
    if formula is None:
        return None
    factors = parse_complexity(formula)

    def work(sized: Submission, declared: str) -> float | None:
        sizes = {name: float(value) for name, value in parse_tres(declared).items()}
        return log_work(factors, sizes | {"cpus": sized.cpus, "nodes": sized.nodes})

    wanted = work(job, hints)
    known = [
        (done, use)
        for run in past
        if not run.failed and run.state == "COMPLETED" and (use := use_of(run))
        if (done := work(run.submission, run.size_hints or "")) is not None
    ]
    if wanted is None or len(known) < MIN_HINTED_RUNS:
        return None
    logs, uses = np.array(known).T
    # Work is counted in multiples of this job's, which keeps huge sizes within a float.
    terms = np.stack([np.ones(len(logs)), np.exp(np.clip(logs - wanted, -50, 50))], axis=1)
    overhead, rate = np.linalg.lstsq(terms / uses[:, None], np.ones(len(uses)))[0]
    if overhead < 0 or rate <= 0 or np.ptp(logs) < np.log(2):
        overhead, rate = 0, np.median(uses / terms[:, 1])
    misses = uses / (overhead + rate * terms[:, 1])
    likely, high = (overhead + rate) * np.quantile(misses, [0.5, 0.98])
    return Estimate(likely=float(likely), safe=float(high) * SAFE_MARGIN)
