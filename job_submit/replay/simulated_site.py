"""Stands in for Slurm and the guardian under one policy: tells the engine of each submission, look and ending."""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from feature_store.records import Run
from feature_store.request import Request, Waiting
from feature_store.resource import MEMORY
from feature_store.slurm.limits import Allowance
from job_submit.config.loading import Config, parse_config
from job_submit.policy.choice import Choice, Decision, Site
from job_submit.policy.engine import Engine
from job_submit.policy.outcomes import WINDOW_JOBS, Spending, ending_of
from job_submit.policy.reasons import Reason
from job_submit.policy.size_classes import size_classes_for
from job_submit.policy.traits import AWAITS_LOAN, TRAIT_LASTS_S, traits_of_name
from job_submit.replay.nodes import assumed_node_mib
from job_submit.replay.pauses import with_pauses
from job_submit.replay.scores import Fitted
from trainer.model.forecast import Forecast, Forecaster
from trainer.training.held_out import TestedModel


@dataclass
class _Family:
    """What the queue would show of it. A start that is still to come shows only that the job waits."""

    # Both in order: of all its jobs, and of those whose memory is lowered.
    starts: list[int] = field(default_factory=list)
    lowered_starts: list[int] = field(default_factory=list)
    ended: int = 0
    # The submissions that may be sized late, each with the indexes of its tasks that are not sized yet.
    unsized: list[tuple[Request, list[int]]] = field(default_factory=list)

    def waiting(self, now: int) -> Waiting:
        running = bisect_right(self.starts, now) - self.ended
        sized = len(self.lowered_starts) - bisect_right(self.lowered_starts, now)
        return Waiting(running=running, starting=running - sized)


class SimulatedSite:
    def __init__(self, config: Config, runs: Sequence[Run], summaries_of: Callable[[Sequence[int]], bytes]) -> None:
        self.config = parse_config(config.values | {"mode": "enforce"}, config.path)
        # By index in `runs`.
        self.results: dict[int, Fitted] = {}
        self._runs, self._summaries_of = runs, summaries_of
        self._engine = Engine(self.config.settings)
        # For late sizes. It keeps recent forecasts, so one that policies shared would let them affect each other.
        self._forecaster = Forecaster(None)
        self._families: defaultdict[int, _Family] = defaultdict(_Family)
        # By index: the decisions that count the job as in flight.
        self._tokens: dict[int, list[str]] = {}
        # By family and trait: the end of the last run that had it on its command line.
        self._traits_seen_at: dict[int, dict[str, int]] = {}
        # Indexes in order of ending, and the pauses that the engine has been told of.
        self._ended: list[int] = []
        self._paused_s: dict[int, int] = {}
        self._memory_enforced = False
        self._largest_mib = self._longest_s = 0.0

    def use_model(self, tested: TestedModel) -> None:
        self._forecaster = Forecaster(tested.model)
        self._engine.update(size_classes_for(tested.held_out, self.config.settings.memory, self._node_mib))

    def submit(self, indexes: list[int], expected: Forecast) -> None:
        """One job, or the tasks of an array."""
        run, token = self._runs[indexes[0]], str(indexes[0])
        traits = traits_of_name(run.name) | ({Reason.HETEROGENEOUS.value} if "+" in run.job_id else set())
        # The run's own command line counts too, since the guardian would have undone the change.
        traits.update(self._traits_seen_at.get(run.family, ()), _command_line_traits(run))
        request = replace(run.request, traits=traits, tasks=len(indexes))
        memory, time, _ = decision = self._decide(run, request, expected, token, run.submit_time)
        family = self._families[run.family]
        for index in indexes:
            self._tokens[index] = [token]
            insort(family.starts, self._runs[index].start_time)
            self.results[index] = Fitted(
                run=self._runs[index],
                memory_mib=run.requested_memory_mib,
                time_limit_s=time.limit or run.time_limit_s,
                reason=decision.reason,
                planned=time.reason is Reason.PLANNED,
            )
            if memory.limit:
                self._give_memory(index, memory, expected)
        if memory.may_size_late and not memory.limit:
            family.unsized.append((replace(request, traits={AWAITS_LOAN} if memory.awaits_loan else set()), indexes))

    def has_unsized(self, family: int) -> bool:
        return bool(self._families[family].unsized)

    def size_waiting(self, family_key: int, now: int) -> None:
        """As the guardian does at a look: the oldest submission first, until one gets no size."""
        family = self._families[family_key]
        while family.unsized:
            request, indexes = family.unsized[0]
            if not (indexes := [index for index in indexes if self._runs[index].start_time > now]):
                del family.unsized[0]
                continue
            expected = self._forecaster.forecast(request, self._summaries_of, now)
            late, token = replace(request, tasks=len(indexes), waiting=family.waiting(now)), f"{indexes[0]} {now}"
            memory = self._decide(self._runs[indexes[0]], late, expected, token, now).memory
            for index in indexes[: memory.tasks]:
                self._tokens[index].append(token)
                self._give_memory(index, memory, expected)
            family.unsized[0] = (request, indexes[memory.tasks :])
            if memory.tasks < len(indexes):
                return

    def end(self, index: int) -> None:
        result = self.results[index]
        run, (token, *late_tokens) = result.run, self._tokens.pop(index)
        self._ended.append(index)
        self._families[run.family].ended += 1
        self._largest_mib = max(self._largest_mib, run.requested_memory_mib or 0)
        accounted = run
        if result.lent and not run.out_of_memory:
            # A loan cannot kill, so the run counts as if it had had it. A suspension in its history was no pause.
            accounted = replace(run, applied_memory_mib=result.memory_mib, start_time=run.end_time - run.elapsed_s)
        ending = ending_of(accounted, token, result.memory_mib, result.time_limit_s, result.lent)
        # History cannot tell how a run that was not measured would have fared under a lower limit.
        self._engine.update(replace(ending, brief=None))
        for late_token in late_tokens:
            self._engine.in_flight.end(late_token, run.job_id)
        seen_at = self._traits_seen_at.pop(run.family, {}) | dict.fromkeys(_command_line_traits(run), run.end_time)
        if recent := {trait: at for trait, at in seen_at.items() if run.end_time <= at + TRAIT_LASTS_S}:
            self._traits_seen_at[run.family] = recent
        self._longest_s = max(self._longest_s, run.time_limit_s or 0)
        self._memory_enforced |= run.out_of_memory

    def count_pauses(self) -> None:
        """Only jobs that have ended are played, since the others' peaks lie in the future.

        A long job can thus turn out to have held up others well before, so the whole window is played each time.
        """
        indexes = self._ended[-WINDOW_JOBS:]
        played = with_pauses([self.results[index] for index in indexes], self.config.settings.replay.node_mib)
        for index, job in zip(indexes, played, strict=True):
            if more_s := job.paused_s - (known_s := self._paused_s.get(index, 0)):
                self._paused_s[index] = job.paused_s
                lost = Spending(paused=bool(job.paused_s) - bool(known_s), core_seconds_lost=job.run.cpus * more_s)
                self._engine.outcomes.spend(job.run.user, job.run.end_time, lost)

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
            settings=self.config.rule_set.resolve(run.request)[0],
            site=Site(memory_enforced=self._memory_enforced, time_min_is_soft=True),
            allowance=allowance,
        )

    def _give_memory(self, index: int, memory: Choice, expected: Forecast) -> None:
        run, curve, kill_chance = self._runs[index], expected.curves[MEMORY], 0.0
        if memory.reason is not Reason.RAISED:
            insort(self._families[run.family].lowered_starts, run.start_time)
            kill_chance = curve.chance_above((memory.limit or 0) / (run.requested_memory_mib or 1)) if curve else 0
        self.results[index] = replace(
            self.results[index], memory_mib=memory.limit, kill_chance=kill_chance, lent=memory.reason is Reason.LENT
        )


def _command_line_traits(run: Run) -> list[Reason]:
    return [Reason.SIGNAL] * run.uses_signal + [Reason.DEADLINE] * run.has_deadline
