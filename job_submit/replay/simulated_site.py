"""Stands in for Slurm and the guardian under one policy: tells the engine of each submission, look and ending."""

import heapq
from array import array
from bisect import bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feature_store.features.windows import WINDOW_RUNS
from feature_store.records import Run
from feature_store.request import Request, Waiting
from feature_store.resource import MEMORY, TIME
from feature_store.slurm.limits import Allowance
from job_submit.config.formulas import formulas_in
from job_submit.config.loading import Config, parse_config
from job_submit.policy.choice import Choice, Decision, Site
from job_submit.policy.engine import Engine
from job_submit.policy.outcomes import WINDOW_JOBS, Spending, ending_of
from job_submit.policy.reasons import Reason
from job_submit.policy.size_classes import size_classes_for
from job_submit.policy.traits import AWAITS_LOAN, TRAIT_LASTS_S, traits_of_name
from job_submit.replay.nodes import assumed_node_mib
from job_submit.replay.pauses import empty_rows, row_of, waits_s
from job_submit.replay.scores import Fitted
from trainer.model.forecast import Forecast, Forecaster
from trainer.model.model import Model, StoredModel
from trainer.training.held_out import HeldOut
from trainer.training.past import Past

# At the same time, a look comes first, so that it sees only runs that ended before it.
_LOOK, _END = range(2)


@dataclass(slots=True)
class _Family:
    """What the queue would show of it. A start that is still to come shows only that the job waits."""

    # Both in order: of all its jobs, and of those whose memory is lowered.
    starts: MutableSequence[int] = field(default_factory=partial(array, "q"))
    lowered_starts: MutableSequence[int] = field(default_factory=partial(array, "q"))
    ended: int = 0
    # The submissions that may be sized late, each with the indexes of its tasks that are not sized yet.
    unsized: list[tuple[Request, list[int]]] = field(default_factory=list)
    is_look_due: bool = False
    # How many had ended when one last timed out after a raise.
    raise_failed_at: float = -inf
    # By trait: the end of the last run that had it on its command line.
    traits_seen_at: dict[str, int] = field(default_factory=dict)

    def waiting(self, now: int) -> Waiting:
        running = bisect_right(self.starts, now) - self.ended
        sized = len(self.lowered_starts) - bisect_right(self.lowered_starts, now)
        return Waiting(running=running, starting=running - sized)


class SimulatedSite:
    def __init__(self, config: Config, jobs: int, forecasts_memory: bool) -> None:
        self.config = parse_config(config.values | {"mode": "enforce"}, config.path)
        # By the job's index: those that have not ended, and those that have but are not handed over yet.
        self._jobs: dict[int, Fitted] = {}
        self._finished: dict[int, Fitted] = {}
        self._handed_over = 0
        # The time, the kind, and the index of the job or the family to look at.
        self._events: list[tuple[int, int, int]] = []
        self._engine = Engine(self.config.settings)
        # Only for late sizes, since the time of a look depends on the policy.
        self._past = Past(formulas_in(config)) if forecasts_memory else None
        self._model: StoredModel | None = None
        self._forecaster: Forecaster | None = None
        self._families: defaultdict[int, _Family] = defaultdict(_Family)
        # By index: the decisions that count the job as in flight.
        self._tokens: dict[int, list[str]] = {}
        # By index, what each job that has ended took of its nodes.
        self._rows = empty_rows(jobs)
        # The jobs that ended last, and the pauses that the engine has been told of.
        self._ended: deque[tuple[int, Run]] = deque(maxlen=WINDOW_JOBS)
        self._paused_s: dict[int, int] = {}
        self._memory_enforced = False
        self._largest_mib = self._longest_s = 0.0

    def use_model(self, model: StoredModel, held_out: HeldOut | None) -> None:
        self._model, self._forecaster = model, None
        if held_out is not None:
            self._engine.update(size_classes_for(held_out, self.config.settings.memory, self._node_mib))
        self._count_pauses()

    def catch_up(self, now: float) -> None:
        while self._events and self._events[0][0] < now:
            time, kind, subject = heapq.heappop(self._events)
            (self._end if kind == _END else self._size_waiting)(subject, time)

    def finished(self) -> Iterator[Fitted]:
        """Each job once, in order of submission, as far as they have ended."""
        while job := self._finished.pop(self._handed_over, None):
            self._handed_over += 1
            yield job

    def waits_s(self) -> NDArray[np.int64]:
        """For how long each job was paused, once all have ended."""
        return waits_s(self._rows, self.config.settings.replay.node_mib)

    def submit(self, tasks: dict[int, Run], expected: Forecast) -> None:
        """One job, or the tasks of an array."""
        indexes = list(tasks)
        run, token = tasks[indexes[0]], str(indexes[0])
        family = self._families[run.family]
        if family.ended - family.raise_failed_at < WINDOW_RUNS:
            # The features come from history as it was recorded, which has none of this policy's raises.
            expected = replace(expected, past=[expected.past[MEMORY], replace(expected.past[TIME], raise_failed=True)])
        traits = traits_of_name(run.name) | ({Reason.HETEROGENEOUS.value} if "+" in run.job_id else set())
        # The run's own command line counts too, since the guardian would have undone the change.
        traits.update(family.traits_seen_at, _command_line_traits(run))
        request = replace(run.request, traits=traits, tasks=len(indexes))
        memory, time, _ = decision = self._decide(run, request, expected, token, run.submit_time)
        for index, task in tasks.items():
            self._tokens[index] = [token]
            insort(family.starts, task.start_time)
            heapq.heappush(self._events, (task.end_time, _END, index))
            self._jobs[index] = Fitted(
                run=task,
                memory_mib=run.requested_memory_mib,
                time_limit_s=time.limit or run.time_limit_s,
                reason=decision.reason,
                planned=time.reason is Reason.PLANNED,
            )
            if memory.limit:
                self._give_memory(index, memory, expected)
        if self._past and memory.may_size_late and not memory.limit:
            family.unsized.append((replace(request, traits={AWAITS_LOAN} if memory.awaits_loan else set()), indexes))

    def _size_waiting(self, family_key: int, now: int) -> None:
        """As the guardian does at a look: the oldest submission first, until one gets no size."""
        family = self._families[family_key]
        family.is_look_due = False
        while family.unsized:
            request, indexes = family.unsized[0]
            indexes = [index for index in indexes if index in self._jobs and self._jobs[index].run.start_time > now]
            if not indexes:
                del family.unsized[0]
                continue
            if not (self._past and self._model and self._model.memory_trees):
                return
            self._forecaster = self._forecaster or Forecaster(Model(self._model))
            expected = self._forecaster.forecast(request, self._past.summaries, now)
            late, token = replace(request, tasks=len(indexes), waiting=family.waiting(now)), f"{indexes[0]} {now}"
            memory = self._decide(self._jobs[indexes[0]].run, late, expected, token, now).memory
            for index in indexes[: memory.tasks]:
                self._tokens[index].append(token)
                self._give_memory(index, memory, expected)
            family.unsized[0] = (request, indexes[memory.tasks :])
            if memory.tasks < len(indexes):
                return

    def _end(self, index: int, now: int) -> None:
        result = self._jobs.pop(index)
        run, (token, *late_tokens) = result.run, self._tokens.pop(index)
        self._finished[index], family = result, self._families[run.family]
        self._ended.append((index, run))
        self._rows[index] = row_of(result)
        if self._past:
            self._past.add(run)
        family.ended += 1
        if run.timed_out and (result.time_limit_s or 0) > (run.time_limit_s or 0):
            # It is taken to have used up the raise as well, since nothing says otherwise.
            family.raise_failed_at = family.ended
        # An ending is what brings a family new evidence, or room for more caps.
        if family.unsized and not family.is_look_due:
            family.is_look_due, interval_s = True, self.config.settings.guardian.interval
            heapq.heappush(self._events, ((now // interval_s + 1) * interval_s, _LOOK, run.family))
        self._largest_mib = max(self._largest_mib, run.requested_memory_mib or 0)
        accounted = run
        if result.lent and not run.out_of_memory:
            # A loan cannot kill, so the run counts as if it had had it. A suspension in its history was no pause.
            accounted = replace(run, applied_memory_mib=result.memory_mib, start_time=run.end_time - run.elapsed_s)
        ending = ending_of(accounted, token, result.memory_mib, result.time_limit_s, result.lent)
        # History cannot tell how a run that was not measured would have fared under a lower limit.
        self._engine.update(replace(ending, brief=None) if ending.brief else ending)
        for late_token in late_tokens:
            self._engine.in_flight.end(late_token, run.job_id)
        seen_at = family.traits_seen_at
        for trait in _command_line_traits(run):
            seen_at[trait] = now
        if seen_at:
            family.traits_seen_at = {trait: at for trait, at in seen_at.items() if now <= at + TRAIT_LASTS_S}
        self._longest_s = max(self._longest_s, run.time_limit_s or 0)
        self._memory_enforced |= run.out_of_memory

    def _count_pauses(self) -> None:
        """Only jobs that have ended are played, since the others' peaks lie in the future.

        A long job can thus turn out to have held up others well before, so the whole window is played each time.
        """
        waits = waits_s(self._rows[[index for index, _ in self._ended]], self.config.settings.replay.node_mib).tolist()
        for (index, run), paused_s in zip(self._ended, waits, strict=True):
            if more_s := paused_s - (known_s := self._paused_s.get(index, 0)):
                self._paused_s[index] = paused_s
                lost = Spending(paused=bool(paused_s) - bool(known_s), core_seconds_lost=run.cpus * more_s)
                self._engine.outcomes.spend(run.user, run.end_time, lost)

    @property
    def _node_mib(self) -> float:
        return self.config.settings.replay.node_mib or assumed_node_mib(self._largest_mib)

    def _decide(self, run: Run, request: Request, expected: Forecast, token: str, now: int) -> Decision:
        limits, asked_mib = self.config.settings.replay, run.requested_memory_mib or 0
        allowance = Allowance(
            max_time_s=limits.max_time or max(self._longest_s, run.time_limit_s or inf),
            max_mib_per_node=limits.max_memory or max(self._largest_mib, asked_mib),
            nodes_lend=True,
            node_mib=max(self._node_mib, asked_mib),
        )
        return self._engine.submit(
            request,
            expected,
            token=token,
            now=now,
            settings=self.config.rule_set.resolve(request)[0],
            site=Site(memory_enforced=self._memory_enforced, time_min_is_soft=True),
            allowance=allowance,
        )

    def _give_memory(self, index: int, memory: Choice, expected: Forecast) -> None:
        run, curve, kill_chance = self._jobs[index].run, expected.curves[MEMORY], 0.0
        if memory.reason is not Reason.RAISED:
            insort(self._families[run.family].lowered_starts, run.start_time)
            kill_chance = curve.chance_above((memory.limit or 0) / (run.requested_memory_mib or 1)) if curve else 0
        self._jobs[index] = replace(
            self._jobs[index], memory_mib=memory.limit, kill_chance=kill_chance, lent=memory.reason is Reason.LENT
        )


def _command_line_traits(run: Run) -> list[Reason]:
    return [Reason.SIGNAL] * run.uses_signal + [Reason.DEADLINE] * run.has_deadline
