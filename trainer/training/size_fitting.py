"""Fits a family's use to its sizes, and chooses among the grid, the formula and the usual model by held-out errors.

An *error* is the logarithm of a run's use over the figure of a fit that left the run out.
"""

from collections.abc import Sequence
from math import log
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from feature_store.features.families import hint_values
from feature_store.features.windows import WINDOW_RUNS
from feature_store.records import Run
from feature_store.resource import MEMORY, Resource
from trainer.advice.complexity import Factor, parse_complexity
from trainer.advice.estimates import SAFE_SHARE
from trainer.features.size_model import (
    LARGEST_USE,
    LEAST_SPAN,
    Axis,
    Basis,
    Method,
    SizeModel,
    in_cube,
    place_of,
    position_of,
    work_of,
)
from trainer.features.sparse_grid import Doubles, fit_grid

LEAST_RUNS = 5
# The time of a fit grows with the cube of its runs.
MOST_RUNS = 500
# The choice goes by the newer half of the runs, and at most so many, because programs change.
SCORED_RUNS = 128
# The less simple of two methods must cut the error to this share, since smaller gains come by chance.
CLEAR_GAIN = 0.9
# With fewer sizes than this, an overhead would fit anything.
PLACES_FOR_OVERHEAD = 4
# If a whole window of the newest runs misses a fit by this much on one side, the program has changed.
CHANGED_BY = log(1.1)


class SizeFitting(NamedTuple):
    model: SizeModel
    # By the job's id and the time of its submission. Read it with `error_of`.
    errors: dict[tuple[str, int], float]
    beats_usual_model: bool


class Candidate(NamedTuple):
    model: SizeModel
    errors: Doubles


def is_whole(run: Run) -> bool:
    """Any other run did only some of its work, and so tells only that it needed no less."""
    return run.state == "COMPLETED" and not run.failed


def use_of(run: Run, resource: Resource) -> float | None:
    """For a run that was killed, the least that it needed."""
    # Accounting rounds a brief run down to no time at all.
    use = run.memory_needed_mib if resource is MEMORY else max(1, run.time_needed_s)
    return log(use) if use else None


def fit_sizes(runs: Sequence[Run], resource: Resource, formula_text: str | None) -> SizeFitting | None:
    """`runs` gave the same hint names, and come newest first. None if too few of them did all of their work."""
    runs = [run for run in runs if is_whole(run) and use_of(run, resource) is not None]
    if len(runs) < LEAST_RUNS:
        return None
    names, formula = tuple(hint_values(runs[0].size_hints)), parse_complexity(formula_text) if formula_text else ()
    # A rule may also match families that lack the formula's names.
    sized = [run for run in runs if work_of(formula, names, _sizes(run)) is not None]
    runs, formula = (sized, formula) if 2 * len(sized) > len(runs) and len(sized) >= LEAST_RUNS else (runs, ())
    table = RunTable(runs[:MOST_RUNS], resource, names, formula)
    candidates = [table.by_formula()] if formula else []
    if table.place_count > 1:
        candidates.append(table.by_grid())
    if not candidates:
        return None
    scored = min(SCORED_RUNS, len(table.uses) // 2)
    scores = [float(np.abs(each.errors[:scored]).mean()) for each in candidates]
    best = -1 if scores[-1] < CLEAR_GAIN * scores[0] else 0
    if WINDOW_RUNS <= (since_change := _missed_alike(candidates[best].errors)) < len(table.uses):
        return fit_sizes(runs[:since_change], resource, formula_text)
    return SizeFitting(
        model=candidates[best].model,
        errors=dict(
            zip([(run.job_id, run.submit_time) for run in runs], candidates[best].errors.tolist(), strict=False)
        ),
        beats_usual_model=scores[best] < CLEAR_GAIN * table.usual_error(scored),
    )


def _missed_alike(errors: Doubles) -> int:
    """How many of the newest runs all lie well above the fit, or all well below it."""
    is_missed = np.sign(errors[0]) * errors > CHANGED_BY
    return len(errors) if is_missed.all() else int(is_missed.argmin())


def error_of(run: Run, fitting: SizeFitting) -> float | None:
    """Of any run with the model's hint names. One that was not fitted is held out already, and is then remembered."""
    identity = run.job_id, run.submit_time
    if identity not in fitting.errors:
        use, expected = use_of(run, fitting.model.resource), fitting.model.expected(run.request)
        if use is None or expected is None:
            return None
        fitting.errors[identity] = use - expected.likely
    return fitting.errors[identity]


def safe_error(errors: Doubles) -> float:
    """What SAFE_SHARE of further runs stay within."""
    rank = SAFE_SHARE * (len(errors) + 1)
    if rank <= len(errors):
        return float(np.interp(rank - 1, np.arange(len(errors)), np.sort(errors)))
    # So few runs do not reach that share. The largest miss either way is scaled up, as for an exponential tail.
    return float(np.abs(errors).max()) * -log(1 - SAFE_SHARE) / log(len(errors) + 1)


def _sizes(run: Run) -> list[float]:
    return [*hint_values(run.size_hints).values(), max(1, run.requested_cpus), max(1, run.nodes)]


class RunTable:
    """The runs as arrays, newest first."""

    def __init__(
        self, runs: list[Run], resource: Resource, names: tuple[str, ...], formula: tuple[Factor, ...]
    ) -> None:
        sizes = [_sizes(run) for run in runs]
        units = [
            0 if min(each) > 0 else min(filter(None, map(abs, each)), default=1) for each in zip(*sizes, strict=True)
        ]
        self.positions: Doubles = np.array([position_of(each, units) for each in sizes])
        self.uses: Doubles = np.array([use_of(run, resource) for run in runs])
        self.work: Doubles = np.array([work_of(formula, names, each) for each in sizes])
        requests = [run.requested_memory_mib if resource is MEMORY else run.time_limit_s for run in runs]
        self.requests = np.log([request or 1 for request in requests])
        places, self.newest_of_place, self.place_of_run = np.unique(
            [place_of(each) for each in self.positions.tolist()], return_index=True, return_inverse=True
        )
        self.place_count = len(places)
        lows, highs = self.positions.min(axis=0).tolist(), self.positions.max(axis=0).tolist()
        self.blank = SizeModel(
            resource=resource,
            basis=Basis(Method.MODEL, len(runs)),
            names=names,
            axes=list(map(Axis, units, lows, highs)),
            formula=formula,
            directions=_principal_ranges(self.positions, self.uses - self.work).astype("<f4").tobytes(),
            places=places.astype("<u4").tobytes(),
            new_place_error=0,
        )

    def by_grid(self) -> Candidate:
        # Runs of one place share a point, so that they can be left out together.
        points = in_cube(self.positions[self.newest_of_place[self.place_of_run]], self.blank.axes)
        fit = fit_grid(points, self.uses - self.work)
        model = replace(self.blank, coefficients=fit.coefficients.astype("<f4").tobytes())
        return self._tested(model, Method.NORMALISED_GRID if model.formula else Method.GRID, *fit[1:])

    def by_formula(self) -> Candidate:
        # Each overhead that is tried is the amount of work that would cost as much.
        overheads = np.array([-np.inf])
        if self.place_count >= PLACES_FOR_OVERHEAD and np.ptp(self.work) >= LEAST_SPAN:
            overheads = np.append(overheads, np.linspace(self.work.min() - 4, self.work.max(), 200))
        rates = self.uses - np.logaddexp(overheads[:, None], self.work)
        medians = np.median(rates, axis=1)
        best = np.abs(rates - medians[:, None]).mean(axis=1).argmin()
        overhead, rate = overheads[best].item(), medians[best].item()
        # The leverages are those of the linear model that touches this one.
        slopes = np.stack([np.ones(len(self.work)), np.exp(overhead - np.logaddexp(overhead, self.work))], axis=1)
        leverages = (slopes * np.linalg.pinv(slopes).T).sum(axis=1)
        model = replace(self.blank, overhead=overhead + rate, rate=rate)
        return self._tested(model, Method.FORMULA, rates[best] - rate, leverages)

    def _tested(self, model: SizeModel, method: Method, residuals: Doubles, leverages: Doubles) -> Candidate:
        """Leaves out each run, and then all the runs of each place. For a linear fit, neither takes a new fit."""
        errors = (residuals / (1 - leverages).clip(1e-9)).clip(-LARGEST_USE, LARGEST_USE)
        new_place_error = 0.0
        if self.place_count > 1:
            pulls, shares = (np.bincount(self.place_of_run, each) for each in (leverages * residuals, leverages))
            at_new_places = residuals[self.newest_of_place] + pulls / (1 - shares).clip(1e-9)
            new_place_error = min(max(0, safe_error(at_new_places) - safe_error(errors)), LARGEST_USE)
        return Candidate(replace(model, basis=Basis(method, len(errors)), new_place_error=new_place_error), errors)

    def usual_error(self, scored: int) -> float:
        """The usual model's mean error on the newest runs.

        The trees may have been trained on these very runs, so the guesses that they start from are scored instead,
        and the best counts. Each is the last of the earlier runs or their median, as it was or scaled by the request.
        """
        errors = []
        for run in range(scored):
            latest = slice(run + 1, run + 1 + WINDOW_RUNS)
            misses = self.uses[run] - self.uses[latest]
            both = np.array([misses, misses - (self.requests[run] - self.requests[latest])])
            errors.append([both[:, 0], np.sort(both)[:, len(misses) // 2]])
        return float(np.abs(errors).mean(axis=0).min())


def _principal_ranges(positions: Doubles, values: Doubles) -> Doubles:
    """Scaled to a rise in use. Where no run has been, it may rise as steeply as among the runs, and in proportion."""
    centred = positions - positions.mean(axis=0)
    variances, vectors = np.linalg.eigh(centred.T @ centred / len(centred))
    directions = vectors.T * max(1, values.std() / max(LEAST_SPAN / 2, variances[-1] ** 0.5))
    along = positions @ directions.T
    return np.column_stack([directions, along.min(axis=0), along.max(axis=0)])
