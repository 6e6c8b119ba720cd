"""Plays history through the live features, training and engine, as if the policy had been enforced."""

from collections.abc import Callable, Sequence
from math import inf

from msgspec.structs import asdict, replace

from feature_store.features.unfinished import Unfinished
from feature_store.records import Run
from feature_store.resource import MEMORY
from feature_store.slurm.limits import Allowance
from job_submit.config.formulas import formulas_in, subject_of
from job_submit.config.loading import Config, parse_config
from job_submit.policy.choice import Site
from job_submit.policy.engine import Engine
from job_submit.policy.outcomes import ending_of, is_killed
from job_submit.policy.pricing import expected_share
from job_submit.policy.reasons import Reason
from job_submit.policy.request import TRAIT_LASTS_S, Request, traits_of_name
from job_submit.policy.size_classes import size_classes_for
from job_submit.replay.evictions import evicted_indexes, with_evictions
from job_submit.replay.scores import Fitted
from trainer.model.forecast import Forecast, Forecaster
from trainer.training.fitting import MIN_RUNS
from trainer.training.held_out import TestedModel
from trainer.training.selection import is_due, train
from trainer.training.timeline import Timeline

# A borrower's neighbours are sought among so many jobs submitted before it, and as many after.
NEIGHBOURS = 300


class _SimulatedSite:
    """Stands in for Slurm under one policy: tells the engine of each submission and ending."""

    def __init__(self, config: Config) -> None:
        self.config = parse_config(config.values | {"mode": "enforce"}, config.path)
        self.results: list[Fitted] = []
        self._engine = Engine(self.config.settings)
        # By family and trait: the end of the last run that had it on its command line.
        self._traits_seen_at: dict[int, dict[str, int]] = {}
        self._likely_mib: list[float] = []
        self._memory_enforced = False
        self._largest_mib = self._longest_s = 0.0

    def use_model(self, tested: TestedModel) -> None:
        settings = self.config.settings
        self._engine.update(
            size_classes_for(tested.held_out, settings.memory, settings.replay.max_memory or self._largest_mib)
        )

    def submit(self, run: Run, expected: Forecast) -> None:
        traits = traits_of_name(run.name) | ({Reason.HETEROGENEOUS.value} if "+" in run.job_id else set())
        # The run's own command line counts too, since the guardian would have undone the change.
        traits.update(self._traits_seen_at.get(run.family, ()), _command_line_traits(run))
        memory, time = decision = self._engine.submit(
            Request(**asdict(run.submission), per_cpu=False, traits=traits),
            expected,
            token=str(len(self.results)),
            now=run.submit_time,
            settings=self.config.rule_set.resolve(subject_of(run))[0],
            site=Site(memory_enforced=self._memory_enforced),
            allowance=self._allowance(run),
        )
        curve, kill_chance = expected.curves[MEMORY], 0.0
        if curve and memory.reason is Reason.CAPPED:
            kill_chance = curve.chance_above((memory.limit or 0) / (run.requested_memory_mib or 1))
        self._likely_mib.append((run.requested_memory_mib or 0) * (expected_share(curve) if curve else 1))
        self.results.append(
            Fitted(
                run=run,
                memory_mib=memory.limit or run.requested_memory_mib,
                time_limit_s=time.limit or run.time_limit_s,
                reason=decision.reason,
                kill_chance=kill_chance,
                lent=memory.reason is Reason.LENT,
            )
        )

    def _allowance(self, run: Run) -> Allowance:
        limits = self.config.settings.replay
        return Allowance(
            max_time_s=limits.max_time or max(self._longest_s, run.time_limit_s or inf),
            max_mib_per_node=limits.max_memory or max(self._largest_mib, run.requested_memory_mib or 0),
            nodes_lend=True,
            node_mib=limits.max_memory or max(self._largest_mib, run.requested_memory_mib or 0),
        )

    def end(self, token: str) -> None:
        result = self.results[int(token)]
        run = result.run
        self._largest_mib = max(self._largest_mib, run.requested_memory_mib or 0)
        accounted = run
        if result.lent and is_killed(run, result.memory_mib):
            killed_at_mib = result.memory_mib if self._seems_evicted(int(token)) else run.killed_at_mib
            accounted = replace(run, applied_memory_mib=result.memory_mib, killed_at_mib=killed_at_mib)
        ending = ending_of(accounted, token, result.memory_mib, result.time_limit_s, result.lent)
        # History cannot tell how a run that was not measured would have fared under a lower limit.
        self._engine.update(replace(ending, brief=None))
        seen_at = self._traits_seen_at.pop(run.family, {}) | dict.fromkeys(_command_line_traits(run), run.end_time)
        if recent := {trait: at for trait, at in seen_at.items() if run.end_time <= at + TRAIT_LASTS_S}:
            self._traits_seen_at[run.family] = recent
        self._longest_s = max(self._longest_s, run.time_limit_s or 0)
        self._memory_enforced |= run.out_of_memory

    def _seems_evicted(self, index: int) -> bool:
        """The peaks of the jobs that are still running lie in the future, so their forecasts stand in."""
        borrower, nearby = self.results[index], slice(max(0, index - NEIGHBOURS), index + NEIGHBOURS)
        start, now = borrower.run.start_time, borrower.run.end_time
        neighbours = [
            job if job.run.end_time <= now else _as_expected(job, likely_mib, now)
            for job, likely_mib in zip(self.results[nearby], self._likely_mib[nearby], strict=True)
            if job.run.start_time <= now and job.run.end_time > start and job is not borrower
        ]
        node_mib = self.config.settings.replay.max_memory or self._largest_mib
        return len(neighbours) in evicted_indexes([*neighbours, borrower], node_mib)


def _as_expected(running: Fitted, likely_mib: float, now: int) -> Fitted:
    return replace(running, run=replace(running.run, end_time=now, peak_memory_mib=likely_mib, killed_at_mib=None))


def _command_line_traits(run: Run) -> list[Reason]:
    return [Reason.SIGNAL] * run.uses_signal + [Reason.DEADLINE] * run.has_deadline


def replay(
    runs: Sequence[Run], configs: Sequence[Config], progress: Callable[[int], object] = int
) -> list[list[Fitted]]:
    """One cluster's runs, in order of submission, under each configuration.

    Training happens once, on the history that the first configuration would have left.
    """
    timeline = Timeline(formulas_in(configs[0]))
    sites = [_SimulatedSite(config) for config in configs]
    forecaster, unfinished = Forecaster(None), Unfinished[str]()
    tested: TestedModel | None = None
    trained_at = 0
    for index, run in enumerate(runs):
        timeline.advance(run.submit_time)
        for token in unfinished.ended_before(run.submit_time):
            for site in sites:
                site.end(token)
        if is_due(timeline.finished, trained_at) and len(timeline.examples) >= MIN_RUNS:
            trained_at = timeline.finished
            tested = train(timeline.examples, tested, trained_at).chosen
            forecaster = Forecaster(tested.model)
            for site in sites:
                site.use_model(tested)
        expected = forecaster.forecast(run.submission, timeline.summaries, run.submit_time)
        for site in sites:
            site.submit(run, expected)
        unfinished.add(run.end_time, str(index))
        for position, accounted in enumerate(_as_accounted(sites[0].results[-1], str(index))):
            timeline.start(accounted, None if position else expected.inputs)
        progress(1)
    return [with_evictions(site.results, site.config.settings.replay.max_memory) for site in sites]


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
