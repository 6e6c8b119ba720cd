"""What a store would hold for the server, kept in memory while runs are added in the order in which they ended."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from feature_store.features.families import keys_of
from feature_store.features.history import History
from feature_store.features.updates import Window, add_summaries
from feature_store.records import Run
from feature_store.request import Request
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

    def summaries(self, keys: Sequence[int]) -> bytes:
        """Under a job's keys, or under the key of its family's size models."""
        windows = [
            Window(summary=self._sizes[key].packed()) if key in self._sizes else self.history.window(key)
            for key in keys
        ]
        add_summaries(windows)
        return _joined(windows)


def _joined(windows: Iterable[Window]) -> bytes:
    return b"".join([window.summary for window in windows])


def as_described(past: Past, runs: Iterable[Run]) -> Iterator[tuple[Run, Forecast]]:
    """Each run, with what `past` held of its job when `runs` gave it. The forecasts have no curves."""

    def known_now(run: Run) -> tuple[Run, Request, list[Window], bytes]:
        request, size_models = run.request, past.summaries([size_models_key(run.family)]) if run.size_hints else b""
        return run, request, [*map(past.history.window, keys_of(request))], size_models

    # A forecaster keeps its latest forecasts, so one that users shared would make it matter who else is described.
    forecasters: defaultdict[str, Forecaster] = defaultdict(lambda: Forecaster(None))
    jobs = map(known_now, runs)
    while some := list(islice(jobs, _JOBS_AT_ONCE)):
        add_summaries(chain.from_iterable(windows for _, _, windows, _ in some))
        for run, request, windows, size_models in some:
            yield run, forecasters[run.user].forecast_from(request, _joined(windows), size_models, run.submit_time)
