"""What a store would hold for the server, kept in memory while runs are added in the order in which they ended."""

from collections import defaultdict
from collections.abc import Sequence

from feature_store.features.history import History
from feature_store.records import Run
from trainer.features.size_model import size_models_key
from trainer.training.family_sizes import FamilySizes, FormulasOf, no_formulas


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
        return self._sizes[keys[0]].packed() if keys[0] in self._sizes else self.history.summaries(keys)
