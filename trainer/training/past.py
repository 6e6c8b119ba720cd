"""What a store would hold for the server, kept in memory while runs are added in the order in which they ended."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

from feature_store.features.families import keys_of
from feature_store.features.history import History
from feature_store.features.updates import Window, add_summaries
from feature_store.records import Run
from trainer.features.size_model import size_models_key
from trainer.model.forecast import Forecast, Forecaster
from trainer.training.family_sizes import FamilySizes, FormulasOf, no_formulas

# Summaries are far cheaper in batches.
_JOBS_AT_ONCE = 200


class Past:
    def __init__(self, formulas_of: FormulasOf = no_formulas) -> None:
        self.history = History()
        self._sizes: defaultdict[int, FamilySizes] = defaultdict(lambda: FamilySizes(formulas_of))

    def add(self, run: Run) -> None:
        self.history.add(run)
        if run.size_hints:
            self._sizes[size_models_key(run.family)].add(run)

    def window(self, key: int) -> Window:
        """Under one of a job's keys, or under the key of its family's size models."""
        return Window(summary=self._sizes[key].packed()) if key in self._sizes else self.history.window(key)

    def summaries(self, keys: Sequence[int]) -> bytes:
        return _summaries_in({key: self.window(key) for key in keys}, keys)


def _summaries_in(windows: dict[int, Window], keys: Sequence[int]) -> bytes:
    add_summaries(windows.values())
    return b"".join([windows[key].summary for key in keys])


def _keys_of(run: Run) -> tuple[int, ...]:
    return keys_of(run.request) + ((size_models_key(run.family),) if run.size_hints else ())


def as_described(past: Past, runs: Iterable[Run]) -> Iterator[tuple[Run, Forecast]]:
    """Each run, with what `past` held of its job when `runs` gave it. The forecasts have no curves."""
    # A forecaster keeps its latest forecasts, so one that users shared would make it matter who else is described.
    forecasters: defaultdict[str, Forecaster] = defaultdict(lambda: Forecaster(None))
    jobs = ((run, {key: past.window(key) for key in _keys_of(run)}) for run in runs)
    while some := list(islice(jobs, _JOBS_AT_ONCE)):
        add_summaries(window for _, known in some for window in known.values())
        for run, known in some:
            yield run, forecasters[run.user].forecast(run.request, partial(_summaries_in, known), run.submit_time)
