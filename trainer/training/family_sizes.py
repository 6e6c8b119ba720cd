"""Turns a family's hinted runs into the size models that caps use, in the same way for the store and for a replay."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from math import nan

from feature_store.features.entries import ENTRY, USE_AT, entry_of
from feature_store.features.families import hint_values
from feature_store.features.sizes_seen import HINTED_RUNS
from feature_store.features.summaries import summarise
from feature_store.features.windows import merged
from feature_store.records import Run
from feature_store.resource import RESOURCES
from trainer.features.size_model import ProvenModel, pack_models
from trainer.training.size_fitting import LEAST_RUNS, MOST_RUNS, SizeFitting, error_of, fit_sizes

# The rules' formula for each resource, for a run.
FormulasOf = Callable[[Run], Sequence[str | None]]

# Bounds the size of a family's record. The sets of hint names that the most runs gave come first.
MOST_NAME_SETS = 4
# A new fit is due when the runs have grown by a quarter, or by so many. Runs in between only test the last fit.
MOST_UNFITTED = MOST_RUNS // 4
KEPT_RUNS = MOST_RUNS + MOST_UNFITTED


def no_formulas(_: Run) -> Sequence[str | None]:
    return None, None


def fitted_count(count: int) -> int:
    """How many of a family's runs there were when a fit was last due."""
    due, following = 0, LEAST_RUNS
    while following <= min(count, KEPT_RUNS):
        due, following = following, following + min(following // 4, MOST_UNFITTED)
    return due + (count - due) // MOST_UNFITTED * MOST_UNFITTED


class FamilySizes:
    """Its models depend only on the runs, and not on when it was asked for them."""

    def __init__(self, formulas_of: FormulasOf, older_runs: int = 0) -> None:
        self._formulas_of, self._count, self._fitted_at = formulas_of, older_runs, 0
        self._runs: deque[tuple[Run, tuple[str, ...], bytes]] = deque(maxlen=KEPT_RUNS)
        self._fittings: list[SizeFitting] = []
        self._packed: bytes | None = None

    def add(self, run: Run) -> None:
        """In the order in which runs ended."""
        self._runs.appendleft((run, tuple(hint_values(run.size_hints)), entry_of(run)))
        self._count, self._packed = self._count + 1, None

    def packed(self) -> bytes:
        if self._packed is None:
            newest_first = sorted(self._runs, key=lambda each: each[2], reverse=True)
            if (due := fitted_count(self._count)) != self._fitted_at:
                self._fitted_at, self._fittings = due, self._fit(newest_first[self._count - due :][:MOST_RUNS])
            self._packed = pack_models([_with_latest_errors(each, newest_first) for each in self._fittings])
        return self._packed

    def _fit(self, newest_first: Iterable[tuple[Run, tuple[str, ...], bytes]]) -> list[SizeFitting]:
        by_names: dict[tuple[str, ...], list[Run]] = {}
        for run, names, _ in newest_first:
            by_names.setdefault(names, []).append(run)
        return [
            fitting
            for alike in sorted(by_names.values(), key=len, reverse=True)[:MOST_NAME_SETS]
            for resource, formula in zip(RESOURCES, self._formulas_of(alike[0]), strict=True)
            if (fitting := fit_sizes(alike, resource, formula))
            if fitting.beats_usual_model
        ]


def _with_latest_errors(fitting: SizeFitting, newest_first: list[tuple[Run, tuple[str, ...], bytes]]) -> ProvenModel:
    """Runs that failed count here, as they do in any window."""
    model, entries = fitting.model, []
    for run, _, entry in [each for each in newest_first if each[1] == model.names][:HINTED_RUNS]:
        fields, error = list(ENTRY.unpack(entry)), error_of(run, fitting)
        fields[USE_AT[model.resource]] = nan if error is None else error
        entries.append(ENTRY.pack(*fields))
    return ProvenModel(model=model, errors=summarise([merged(b"", entries)])[0], last_end=newest_first[0][0].end_time)
