"""Walks history in order, so that each job is described by what was known when it was submitted."""

from collections import deque
from collections.abc import Iterable

from msgspec import Struct

from feature_store.features.families import keys_of
from feature_store.features.history import History
from feature_store.features.unfinished import Unfinished
from feature_store.records import Run
from trainer.features.inputs import CURRENT, Floats
from trainer.features.job import jobs_of

MAX_EXAMPLES = 30_000


class Example(Struct, gc=False):
    inputs: Floats
    run: Run
    known_at: int


class Timeline:
    def __init__(self) -> None:
        self.history = History()
        # In the order in which their outcomes became known.
        self.examples: deque[Example] = deque(maxlen=MAX_EXAMPLES)
        self.finished = 0
        self._running: Unfinished[tuple[Run, Floats | None]] = Unfinished()
        self._cut_short: dict[tuple[str, str | None], Example] = {}

    def start(self, run: Run, inputs: Floats | None) -> None:
        """Nothing of the run is used until it has ended. Without inputs it is history but not an example."""
        self._running.add(run.end_time, (run, inputs))

    def advance(self, now: float) -> None:
        """Learn from the runs that ended before now."""
        for run, inputs in self._running.ended_before(now):
            self.history.add(run)
            self.finished += 1
            identity = (run.job_id, run.token)
            if first := self._cut_short.pop(identity, None):
                # A rescued job is one submission, and its rerun shows what it really needed.
                first.run = run
            elif inputs is not None:
                self.examples.append(Example(inputs=inputs, run=run, known_at=run.end_time))
                if run.token and (run.killed_by_cap or run.state == "REQUEUED" or run.timed_out):
                    self._cut_short[identity] = self.examples[-1]


def examples_of(runs: Iterable[Run], ending_from: int = 0) -> list[Example]:
    """`runs` come in order of submission. Those that ended earlier than `ending_from` serve only as history."""
    timeline = Timeline()
    for run in runs:
        timeline.advance(run.submit_time)
        inputs = None
        if run.end_time >= ending_from:
            job = run.submission
            inputs = CURRENT.inputs(jobs_of(job, timeline.history.summaries(keys_of(job)), run.submit_time))
        timeline.start(run, inputs)
    timeline.advance(float("inf"))
    return list(timeline.examples)
