"""Walks history in order, so that each job is described by what was known when it was submitted."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from msgspec import Struct

from feature_store.features.families import keys_of
from feature_store.features.history import History
from feature_store.features.unfinished import Unfinished
from feature_store.records import Run
from trainer.features.inputs import CURRENT, Floats
from trainer.features.job import jobs_of
from trainer.features.size_model import size_models_key
from trainer.training.family_sizes import FamilySizes, FormulasOf, no_formulas

MAX_EXAMPLES = 30_000


class Example(Struct, gc=False):
    inputs: Floats
    run: Run
    known_at: int


class Timeline:
    def __init__(self, formulas_of: FormulasOf = no_formulas) -> None:
        self._history = History()
        self._sizes: defaultdict[int, FamilySizes] = defaultdict(lambda: FamilySizes(formulas_of))
        # In the order in which their outcomes became known.
        self.examples: deque[Example] = deque(maxlen=MAX_EXAMPLES)
        self.finished = 0
        self._running: Unfinished[tuple[Run, Floats | None]] = Unfinished()
        self._cut_short: dict[tuple[str, str | None], Example] = {}

    def summaries(self, keys: Sequence[int]) -> bytes:
        """What a store would hold under a job's keys, or under the key of its family's size models."""
        return self._sizes[keys[0]].packed() if keys[0] in self._sizes else self._history.summaries(keys)

    def start(self, run: Run, inputs: Floats | None) -> None:
        """Nothing of the run is used until it has ended. Without inputs it is history but not an example."""
        self._running.add(run.end_time, (run, inputs))

    def advance(self, now: float) -> None:
        """Learn from the runs that ended before now."""
        for run, inputs in self._running.ended_before(now):
            self._history.add(run)
            if run.size_hints:
                self._sizes[size_models_key(run.family)].add(run)
            self.finished += 1
            identity = (run.job_id, run.token)
            if first := self._cut_short.pop(identity, None):
                # A rescued job is one submission, and its rerun shows what it really needed.
                first.run = run
            elif inputs is not None:
                self.examples.append(Example(inputs=inputs, run=run, known_at=run.end_time))
                if run.token and (run.killed_by_cap or run.state == "REQUEUED" or run.timed_out):
                    self._cut_short[identity] = self.examples[-1]


def examples_of(runs: Iterable[Run], ending_from: int = 0, formulas_of: FormulasOf = no_formulas) -> list[Example]:
    """`runs` come in order of submission. Those that ended earlier than `ending_from` serve only as history."""
    timeline = Timeline(formulas_of)
    for run in runs:
        timeline.advance(run.submit_time)
        inputs = None
        if run.end_time >= ending_from:
            job = run.request
            size_models = timeline.summaries([size_models_key(job.family)]) if job.size_hints else b""
            inputs = CURRENT.inputs(jobs_of(job, timeline.summaries(keys_of(job)), run.submit_time, size_models))
        timeline.start(run, inputs)
    timeline.advance(float("inf"))
    return list(timeline.examples)
