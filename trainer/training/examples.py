"""Walks history once, in order, so that each job is described by what was known when it was submitted."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct

from feature_store.features.unfinished import as_submitted
from feature_store.records import Run
from trainer.advice.features import LatestRuns, Situation
from trainer.features.inputs import Floats
from trainer.training.dataset import OUTCOME, Dataset, outcome_of
from trainer.training.family_sizes import FormulasOf, no_formulas
from trainer.training.past import Past, as_described

MAX_EXAMPLES = 30_000


class Example(Struct, gc=False):
    # For the models of memory and time, and for those of advice.
    inputs: Floats
    situation: Situation
    run: Run
    known_at: int


def examples_of(runs: Sequence[Run], formulas_of: FormulasOf = no_formulas) -> list[Example]:
    """Of the runs that ended last, in that order. `runs` come in order of submission."""
    ending_from = min(sorted(run.end_time for run in runs)[-MAX_EXAMPLES:], default=0)
    past, latest, situations = Past(formulas_of), LatestRuns(), []

    def wanted() -> Iterator[Run]:
        for run in as_submitted(runs, past.add, latest.add):
            if run.end_time >= ending_from:
                situations.append(latest.situation(run.request, run.submit_time))
                yield run

    described = [
        Example(inputs=known.inputs, situation=situations[at], run=run, known_at=run.end_time)
        for at, (run, known) in enumerate(as_described(past, wanted()))
    ]
    examples: list[Example] = []
    cut_short: dict[tuple[str, str | None], Example] = {}
    for example in sorted(described, key=lambda each: each.known_at):
        run = example.run
        if first := cut_short.pop((run.job_id, run.token), None):
            # A rescued job is one submission, and its rerun shows what it really needed.
            first.run = run
            continue
        examples.append(example)
        if run.token and (run.killed_by_cap or run.state == "REQUEUED" or run.timed_out):
            cut_short[run.job_id, run.token] = example
    return examples[-MAX_EXAMPLES:]


def dataset_of(examples: Sequence[Example]) -> Dataset:
    outcomes = np.array([outcome_of(each.run, each.known_at) for each in examples], OUTCOME)
    return Dataset(np.stack([each.inputs for each in examples]), outcomes)
