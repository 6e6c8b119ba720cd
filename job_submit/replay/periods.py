"""The second stage of a replay: a model for each period between two trainings, and its forecasts for the period."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feature_store.readers.parquet import PackedRuns
from feature_store.resource import RESOURCES
from job_submit.replay.descriptions import Described
from job_submit.replay.workers import Advance, Workers
from trainer.model.curve import Curve
from trainer.model.forecast import Forecast, PastRuns
from trainer.model.model import Model, StoredModel
from trainer.training.examples import MAX_EXAMPLES
from trainer.training.fitting import fit_model
from trainer.training.held_out import NO_HELD_OUT, HeldOut, TestedModel
from trainer.training.selection import MAX_TEST_JOBS, is_due, jobs_to_test, select


class Period(NamedTuple):
    # The numbers of the jobs that were submitted in it.
    jobs: slice
    # The first period has none of these.
    model: StoredModel | None = None
    held_out: HeldOut | None = None
    curves: Path | None = None

    def forecasts(self, described: Described) -> Iterator[Forecast]:
        """One for each job."""
        _, descriptions, which = described.read(self.jobs)
        curves = dict(np.load(self.curves)) if self.curves else {}
        by_resource = [curves.get(str(resource)) for resource in RESOURCES]
        distinct = [
            Forecast(
                curves=[None if each is None else Curve(*each[row]) for each in by_resource],
                past=[PastRuns(*each) for each in past],
                inputs=inputs,
                name_ended_at=name_ended_at,
            )
            for row, (inputs, past, name_ended_at) in enumerate(
                zip(
                    descriptions["inputs"],
                    *(descriptions[name].tolist() for name in ("past", "name_ended_at")),
                    strict=True,
                )
            )
        ]
        return map(distinct.__getitem__, which.tolist())


class _Training(NamedTuple):
    # The number of the first job that is submitted after it, and of those that it learns from in order of ending.
    before_job: int
    examples: NDArray[Any]
    finished: int

    @property
    def tested(self) -> int:
        return jobs_to_test(len(self.examples))


def periods_of(runs: PackedRuns, described: Described, workers: Workers, with_held_out: bool) -> list[Period]:
    """Only size classes need a model's held-out forecasts, which take as long again as the period's own."""
    trainings = list(_trainings(runs))
    total = sum(len(training.examples) for training in trainings)
    candidates = workers.map("Training", total, partial(_fit, described), trainings)
    first, *spans = (slice(*ends) for ends in pairwise([0, *(each.before_job for each in trainings), len(runs)]))
    periods: list[Period] = []
    current: TestedModel | None = None
    for training, candidate, span in zip(trainings, candidates, spans, strict=True):
        data = described.dataset(training.examples if with_held_out else training.examples[-MAX_TEST_JOBS:])
        if current or with_held_out:
            current = select(data, len(data.inputs) - training.tested, Model(candidate), current).chosen
        else:
            # A first model has no rival, so `select` would only fit another to make its held-out forecasts.
            current = TestedModel(model=Model(candidate), held_out=NO_HELD_OUT)
        periods.append(Period(span, current.model.stored, current.held_out if with_held_out else None))
    return [Period(first), *workers.map("Forecasting", len(runs) - first.stop, partial(_score, described), periods)]


def _trainings(runs: PackedRuns) -> Iterator[_Training]:
    """At each submission at which `train --if-due` would train, on the runs that had ended before it."""
    submitted, ended = map(np.array, runs.columns("submit_time", "end_time").columns)
    by_end = ended.argsort(kind="stable")
    finished, last = ended[by_end].searchsorted(submitted), 0
    while (job := bisect_left(finished, True, key=partial(is_due, runs_at_last_training=last))) < len(runs):
        last = int(finished[job])
        yield _Training(before_job=job, examples=by_end[:last][-MAX_EXAMPLES:], finished=last)


def _fit(described: Described, training: _Training, advance: Advance) -> StoredModel:
    count = len(training.examples)
    model = fit_model(described.dataset(training.examples), count - training.tested, training.finished)
    advance(count)
    return model.stored


def _score(described: Described, period: Period, advance: Advance) -> Period:
    assert period.model
    model, (jobs, descriptions, _) = Model(period.model), described.read(period.jobs)
    curves = {resource: model.curves(descriptions["inputs"][:, resource], resource) for resource in model.classifiers}
    arrays: dict[str, Any] = {str(each): np.stack([one.limits, one.chances], axis=1) for each, one in curves.items()}
    with NamedTemporaryFile(dir=described.jobs.parent, delete=False) as file:
        np.savez(file, **arrays)
    advance(len(jobs))
    return period._replace(curves=Path(file.name))
