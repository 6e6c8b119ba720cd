"""Advice from the sizes that a job declares, which can reach beyond any input seen so far."""

from collections.abc import Sequence
from math import exp, log

import numpy as np

from feature_store.features.entries import AFTER_KILL
from feature_store.features.families import hint_values
from feature_store.features.summaries import LATEST_RUNS
from feature_store.records import Run
from feature_store.request import Request
from feature_store.resource import MEMORY, Resource
from trainer.advice.estimates import Estimate
from trainer.features.size_model import LARGEST_USE
from trainer.training.size_fitting import error_of, fit_sizes, is_whole, safe_error

# Runs that are all alike have no errors to show that the next may differ a little.
SAFE_MARGIN = log(1.1)


def estimate_from_hints(
    resource: Resource, formula: str | None, job: Request, past: Sequence[Run], usual: Estimate | None
) -> Estimate | None:
    """The better of a size model's estimate and the usual one. `past` has the family's hinted runs, newest first."""
    names = hint_values(job.size_hints).keys()
    past = [run for run in past if hint_values(run.size_hints).keys() == names]
    fitting = fit_sizes(past, resource, formula)
    if not fitting or not (expected := fitting.model.expected(job)):
        return usual
    # Runs cannot test a formula beyond their own sizes, so there the admin's word counts.
    if usual and not fitting.beats_usual_model and not (fitting.model.formula and expected.is_outside):
        return usual
    errors, latest = [], []
    for age, run in enumerate(past):
        was_killed = run.out_of_memory if resource is MEMORY else run.timed_out
        if (error := error_of(run, fitting)) is not None and (error > 0 or is_whole(run)):
            errors.append(error)
            if age < LATEST_RUNS:
                latest.append(error + AFTER_KILL * was_killed)
    # The latest runs are the first sign that the program has changed.
    safe = expected.cautious + expected.doubt + max(0, safe_error(np.array(errors)), *latest) + SAFE_MARGIN
    # So far from the runs, any figure would mislead.
    if safe >= LARGEST_USE:
        return None
    request = job.memory_mib if resource is MEMORY else job.time_limit_s
    return Estimate(
        likely=exp(expected.likely),
        safe=exp(safe),
        basis=fitting.model.basis,
        chance_short=float(np.mean(expected.likely + np.array(errors) > log(request))) if request else 0,
    )
