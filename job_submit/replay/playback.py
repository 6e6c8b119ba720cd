"""Plays history through the live features, training and engine, as if the policy had been enforced."""

import heapq
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from feature_store.records import Run, submission_id
from job_submit.config.formulas import formulas_in
from job_submit.config.loading import Config
from job_submit.replay.pauses import with_pauses
from job_submit.replay.scores import Fitted
from job_submit.replay.simulated_site import SimulatedSite
from trainer.features.inputs import Floats
from trainer.model.forecast import Forecaster
from trainer.training.fitting import MIN_RUNS
from trainer.training.held_out import TestedModel
from trainer.training.selection import is_due, train
from trainer.training.timeline import Timeline

# At the same time, a look comes first, so that it sees only runs that ended before it.
_LOOK, _END = range(2)


def replay(
    runs: Sequence[Run], configs: Sequence[Config], progress: Callable[[int], object] = int
) -> list[list[Fitted]]:
    """One cluster's runs, in order of submission, under each configuration.

    Training happens once, on the history that the first configuration would have left.
    """
    playback = _Playback(runs, configs)
    for indexes in _submissions(runs):
        playback.submit(indexes)
        progress(len(indexes))
    # Jobs that still wait may yet be sized.
    playback.catch_up(max((run.start_time for run in runs), default=0))
    return [
        with_pauses([site.results[index] for index in range(len(runs))], site.config.settings.replay.node_mib)
        for site in playback.sites
    ]


def _submissions(runs: Sequence[Run]) -> Iterable[list[int]]:
    """The tasks of an array are one submission, unless they have since been requeued or given other requests."""
    indexes: dict[object, list[int]] = {}
    for index, run in enumerate(runs):
        # An array's tasks may run in different partitions.
        array = (submission_id(run.job_id), run.submit_time, replace(run.request, partition=""))
        key = array if "_" in run.job_id else index
        indexes.setdefault(key, []).append(index)
    return indexes.values()


class _Playback:
    def __init__(self, runs: Sequence[Run], configs: Sequence[Config]) -> None:
        self._runs, self._timeline = runs, Timeline(formulas_in(configs[0]))
        self.sites = [SimulatedSite(config, runs, self._timeline.summaries) for config in configs]
        self._forecaster = Forecaster(None)
        self._tested: TestedModel | None = None
        self._trained_at = 0
        self._look_interval_s = configs[0].settings.guardian.interval
        # The time, the kind, and the index of the run or the family to look at.
        self._events: list[tuple[int, int, int]] = []
        self._families_due: set[int] = set()
        # By index, until the run has ended.
        self._inputs: dict[int, Floats] = {}

    def submit(self, indexes: list[int]) -> None:
        run = self._runs[indexes[0]]
        self.catch_up(run.submit_time)
        self._train_if_due()
        expected = self._forecaster.forecast(run.request, self._timeline.summaries, run.submit_time)
        for site in self.sites:
            site.submit(indexes, expected)
        for index in indexes:
            self._inputs[index] = expected.inputs
            heapq.heappush(self._events, (self._runs[index].end_time, _END, index))

    def catch_up(self, now: int) -> None:
        while self._events and self._events[0][0] < now:
            time, kind, subject = heapq.heappop(self._events)
            if kind == _END:
                self._end(subject)
                continue
            self._families_due.remove(subject)
            self._timeline.advance(time)
            for site in self.sites:
                site.size_waiting(subject, time)
        self._timeline.advance(now)

    def _end(self, index: int) -> None:
        run, inputs = self._runs[index], self._inputs.pop(index)
        for position, accounted in enumerate(_as_accounted(self.sites[0].results[index], str(index))):
            self._timeline.start(accounted, None if position else inputs)
        for site in self.sites:
            site.end(index)
        # An ending is what brings a family new evidence, or room for more caps.
        if run.family not in self._families_due and any(site.has_unsized(run.family) for site in self.sites):
            self._families_due.add(run.family)
            next_look = (run.end_time // self._look_interval_s + 1) * self._look_interval_s
            heapq.heappush(self._events, (next_look, _LOOK, run.family))

    def _train_if_due(self) -> None:
        timeline = self._timeline
        if is_due(timeline.finished, self._trained_at) and len(timeline.examples) >= MIN_RUNS:
            self._trained_at = timeline.finished
            self._tested = train(timeline.examples, self._tested, self._trained_at).chosen
            self._forecaster = Forecaster(self._tested.model)
            for site in self.sites:
                site.use_model(self._tested)
                site.count_pauses()


def _as_accounted(result: Fitted, token: str) -> list[Run]:
    """The runs that accounting would have shown for this job."""
    recorded = result.run
    run = replace(recorded, token=token, applied_memory_mib=None, applied_time_limit_s=None)
    if result.killed:
        # When the kill would have come is unknown, so it comes last, and only the rerun shows the true peak.
        killed = replace(run, applied_memory_mib=result.memory_mib, killed_at_mib=result.memory_mib, state="REQUEUED")
        end_time = run.end_time + run.elapsed_s
        return [killed, replace(run, submit_time=run.end_time, start_time=run.end_time, end_time=end_time)]
    if result.memory_capped:
        run = replace(run, applied_memory_mib=result.memory_mib)
    if (result.time_limit_s or 0) > (run.time_limit_s or 0):
        # A run that timed out is taken to have used up a raise as well, since nothing says otherwise.
        run = replace(run, applied_time_limit_s=result.time_limit_s)
    return [run]
