"""Plays history through the live features, training and decide(), as if the policy had been enforced."""

from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from feature_store.limits import Allowance
from feature_store.records import Run
from job_submit.policy.budget import WINDOW_RUNS, WINDOW_S, PriceList, Spending
from job_submit.policy.config import Config, parse_config
from job_submit.policy.decide import Decision, Policy, Site, decide
from job_submit.policy.ledger import TRAIT_LASTS_S, FailureWatch, Ledger
from job_submit.policy.pricing import Prices
from job_submit.policy.reasons import Reason
from job_submit.policy.request import Request, traits_of_name
from job_submit.policy.rules import Subject
from job_submit.replay.scores import Fitted
from trainer.forecast import Forecast, forecast
from trainer.inputs import inputs_of
from trainer.timeline import Timeline
from trainer.training import MIN_RUNS, Champion, is_due, train
from trainer.trials import Trials

_REPRICE_AFTER_RUNS = 50


class Enforcer:
    """One policy's side of a replay: its prices, its ledger and its decisions."""

    def __init__(self, config: Config) -> None:
        self.config = parse_config(config.values | {"mode": "enforce"}, config.path)
        self.results: list[Fitted] = []
        self._ledger = Ledger()
        self._failures = FailureWatch()
        self._in_flight: dict[int, Fitted] = {}
        # By family and trait: the end of the last run that had it on its command line.
        self._traits_seen_at: dict[int, dict[str, int]] = {}
        self._spent = Spending()
        self._recent: deque[Fitted] = deque()
        self._price_list: PriceList | None = None
        self._site = Site(Prices(), memory_enforced=False)
        self._largest_mib = self._longest_s = 0.0
        self._unpriced_runs = 0

    def calibrate(self, trials: Trials) -> None:
        node_mib = self.config.settings.replay.max_memory or self._largest_mib
        self._price_list = PriceList(trials, self.config.settings, node_mib)
        self._reprice()

    def _reprice(self) -> None:
        self._unpriced_runs = 0
        if self._price_list:
            self._site = replace(self._site, prices=self._price_list.prices(self._spent))

    def submit(self, index: int, run: Run, expected: Forecast) -> Fitted:
        job, now = run.submission, run.submit_time
        settings, _ = self.config.rulebook.resolve(
            Subject(run.cluster, run.partition, run.account, run.qos, run.user, run.name)
        )
        traits = traits_of_name(run.name) | ({Reason.HETEROGENEOUS.value} if "+" in run.job_id else set())
        # The run's own command line counts too, since the guardian would have undone the change.
        traits.update(self._traits_seen_at.get(run.family, ()), _command_line_traits(run))
        request = Request(
            job.user, job.name, job.family, job.nodes, job.cpus, job.memory_mib, False, job.time_limit_s, traits=traits
        )
        standing = self._ledger.standing(job, expected, now)
        decision = decide(request, expected, Policy(settings, self._site, self._allowance(run), standing))
        result = Fitted(
            run,
            decision.memory.limit or job.memory_mib,
            decision.time.limit or job.time_limit_s,
            decision.reason,
            _kill_chance(request, expected, decision),
        )
        self._ledger.note_attempt(job, expected, now)
        self._ledger.count_caps(job.family, result.memory_capped, result.time_capped)
        self._in_flight[index] = result
        self.results.append(result)
        return result

    def _allowance(self, run: Run) -> Allowance:
        limits = self.config.settings.replay
        return Allowance(
            max_time_s=limits.max_time
            or (max(self._longest_s, run.time_limit_s) if run.time_limit_s else float("inf")),
            max_mib_per_node=limits.max_memory or max(self._largest_mib, run.requested_memory_mib or 0),
        )

    def finish(self, index: int) -> None:
        result = self._in_flight.pop(index, None)
        if result is None:
            return
        run = result.run
        seen_at = self._traits_seen_at.pop(run.family, {}) | dict.fromkeys(_command_line_traits(run), run.end_time)
        if recent := {trait: at for trait, at in seen_at.items() if run.end_time <= at + TRAIT_LASTS_S}:
            self._traits_seen_at[run.family] = recent
        self._largest_mib = max(self._largest_mib, run.requested_memory_mib or 0)
        self._longest_s = max(self._longest_s, run.time_limit_s or 0)
        if run.out_of_memory and not self._site.memory_enforced:
            self._site = replace(self._site, memory_enforced=True)
        self._ledger.count_caps(run.family, -result.memory_capped, -result.time_capped)
        capped = result.memory_capped or result.time_capped
        if result.killed or (capped and self._failures.blames_caps(run.family, run.state == "FAILED")):
            self._ledger.backed_off_until[run.family] = run.end_time + self.config.settings.guardian.backoff
        self._recent.append(result)
        self._spend(result, 1)
        while len(self._recent) > WINDOW_RUNS and self._recent[0].run.end_time < run.end_time - WINDOW_S:
            self._spend(self._recent.popleft(), -1)
        self._unpriced_runs += 1
        if result.killed or self._unpriced_runs >= _REPRICE_AFTER_RUNS:
            self._reprice()

    def _spend(self, result: Fitted, sign: int) -> None:
        run, spent = result.run, self._spent
        spent.jobs += sign
        spent.extended += sign * result.extended
        if run.peak_memory_mib or run.out_of_memory:
            spent.measured_jobs += sign
            spent.core_seconds += sign * run.cpus * run.elapsed_s
            spent.killed += sign * result.killed
            spent.core_seconds_lost += sign * result.killed * run.cpus * run.elapsed_s


def _command_line_traits(run: Run) -> list[Reason]:
    return [Reason.SIGNAL] * run.uses_signal + [Reason.DEADLINE] * run.has_deadline


def _kill_chance(request: Request, expected: Forecast, decision: Decision) -> float:
    if decision.memory.reason is not Reason.CAPPED or not expected.memory:
        return 0
    return expected.memory.chance_above((decision.memory.limit or 0) / (request.memory_mib or 1))


def replay(
    runs: Sequence[Run], configs: Sequence[Config], progress: Callable[[int], object] = int
) -> list[list[Fitted]]:
    """One cluster's runs, in order of submission, under each configuration.

    Training happens once, on the history that the first configuration would have left.
    """
    timeline, enforcers = Timeline(), [Enforcer(config) for config in configs]
    champion: Champion | None = None
    trained_at = 0
    for index, run in enumerate(runs):
        for finished in timeline.advance(run.submit_time):
            if finished.token:
                for enforcer in enforcers:
                    enforcer.finish(int(finished.token))
        if is_due(timeline.finished, trained_at) and len(timeline.examples) >= MIN_RUNS:
            trained_at = timeline.finished
            champion = train(timeline.examples, champion, 0, trained_at).winner
            for enforcer in enforcers:
                enforcer.calibrate(champion.trials)
        model = champion.model if champion else None
        expected = forecast(run.submission, timeline.history.summaries, model, run.submit_time)
        first, *_ = [enforcer.submit(index, run, expected) for enforcer in enforcers]
        for position, accounted in enumerate(_as_accounted(first, str(index))):
            timeline.start(accounted, None if position else inputs_of(expected.rows))
        progress(1)
    return [enforcer.results for enforcer in enforcers]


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
