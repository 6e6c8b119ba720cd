"""Sets the prices of risk from the admin's budget.

Every pair of prices is tried on the model's recent out-of-sample forecasts, and the pair that saves most within
the budget wins. What has really been spent lately then tightens or loosens that budget.
"""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from feature_store.features import MEMORY, TIME
from feature_store.units import DAY
from job_submit.policy import pricing
from job_submit.policy.pricing import Prices
from job_submit.policy.settings import JobSettings
from job_submit.policy.size_classes import learn_size_classes
from trainer.dataset import ROUNDING
from trainer.outlook import Outlooks
from trainer.trials import Trials

# Spending is counted over this long, or over the latest runs if those reach further back.
WINDOW_S, WINDOW_RUNS = 30 * DAY, 20_000
# One family's caps in flight are held to the kills allowed in the window, or in this many jobs on a new site.
LEAST_JOBS = 7500
# As multiples of the mean job's memory-seconds, and of the cluster's memory per core.
KILL_PRICES = (0.3, 1, 2, 4, 8, 16, 32, 64, 128, 300, 1000, 10_000)
CORE_PRICES = (1, 2, 4, 6, 9, 13, 20, 32, 64, 200)
EXTENSION_PRICES = (0.1, 0.125, 0.15, 0.2, 0.3, 0.5, 1, 2, 5, 20)
# Of prices that save about the same, the safest is taken.
NEARLY_BEST = 0.985
# Passing the budget stops all caps, so spending is steered towards this share of it. Prices aim past that by GAIN
# times the shortfall, within these shares of the budget.
TARGET, GAIN, LEAST_AIM, MOST_AIM = 0.8, 1.5, 0.1, 1.2
# Kills are rare and lumpy, so a trial's risk is this much what was expected of it, and the rest what happened.
EXPECTED_WEIGHT = 0.85


class Spending(Struct):
    """Recent jobs, and the harm that caps did them. The first two count only jobs whose memory is known."""

    measured_jobs: int = 0
    core_seconds: int = 0
    jobs: int = 0
    killed: int = 0
    core_seconds_lost: int = 0
    extended: int = 0

    @property
    def killed_share(self) -> float:
        return self.killed / max(1, self.measured_jobs, self.killed)

    @property
    def lost_share(self) -> float:
        return self.core_seconds_lost / max(1, self.core_seconds, self.core_seconds_lost)

    @property
    def extended_share(self) -> float:
        return self.extended / max(1, self.jobs, self.extended)

    def passes_memory_budget(self, settings: JobSettings) -> bool:
        # One kill says nothing about a rate.
        budget = settings.memory
        return self.killed > 1 and (
            self.killed_share > budget.max_killed or self.lost_share > budget.max_core_hours_lost
        )


class _MemoryOffer(NamedTuple):
    prices: Prices
    saving: float
    killed: float
    lost: float


class _TimeOffer(NamedTuple):
    prices: Prices
    extended: float


class PriceList:
    """What each price would have saved and cost on a model's trials."""

    def __init__(self, trials: Trials, settings: JobSettings, node_mib: float | None = None) -> None:
        self._settings = settings
        measured = trials[~np.isnan(trials["peak"])]
        self._time = _time_offers(trials, settings) if len(trials) else []
        self._memory: list[list[_MemoryOffer]] = []
        self._size_classes: tuple[int, ...] = ()
        if len(measured):
            market, memory = _MemoryTrials(measured, settings), settings.memory
            self._memory = [[market.offer(kill, core) for kill in KILL_PRICES] for core in CORE_PRICES]
            if memory.size_classes:
                shares, _ = market.caps(self._memory_prices(memory.max_killed, memory.max_core_hours_lost))
                caps_mib, seconds = (shares * measured["request_mib"])[shares < 1], measured["elapsed_s"][shares < 1]
                self._size_classes = learn_size_classes(caps_mib, seconds, memory.size_classes, node_mib)

    def prices(self, spent: Spending) -> Prices:
        if spent.passes_memory_budget(self._settings):
            return Prices()
        memory, time = self._settings.memory, self._settings.time
        killed, lost = _aim(memory.max_killed, spent.killed_share), _aim(memory.max_core_hours_lost, spent.lost_share)
        chosen = self._memory_prices(killed, lost)
        extended = min(time.max_extended, 3 * time.max_extended - 2 * spent.extended_share)
        of_time = next((offer.prices for offer in self._time if offer.extended < extended), Prices())
        return replace(
            chosen,
            extension=of_time.extension,
            overrun_second=of_time.overrun_second,
            size_classes_mib=self._size_classes,
            kills_allowed=int(memory.max_killed * max(LEAST_JOBS, spent.measured_jobs)),
            kills_left=int(memory.max_killed * spent.measured_jobs) - spent.killed,
            core_seconds_left=memory.max_core_hours_lost * spent.core_seconds - spent.core_seconds_lost,
        )

    def _memory_prices(self, killed: float, lost: float) -> Prices:
        """Each price answers to its own budget. Letting one stand in for the other misprices the next large job."""
        for offers in self._memory:
            allowed = [offer for offer in offers if offer.killed < killed]
            if allowed:
                enough = min(allowed[0].saving, NEARLY_BEST * allowed[0].saving)
                safest = [offer for offer in allowed if offer.saving >= enough][-1]
                if safest.lost < lost:
                    return safest.prices
        return Prices()


def _aim(budget: float, spent: float) -> float:
    target = TARGET * budget
    return min(max(target + GAIN * (target - spent), LEAST_AIM * budget), MOST_AIM * budget)


def _outlooks(trials: Trials, resource: int) -> Outlooks:
    return np.stack([trials[field][:, resource] for field in ("ladder", "chances")], axis=1)


def _lowest(trials: Trials, resource: int, floor: Any, max_cut: float, settings: JobSettings) -> Any:
    eligible = trials["user_runs"][:, resource] >= settings.min_history
    return np.where(eligible, np.maximum(floor, 1 - max_cut), 1)


class _MemoryTrials:
    def __init__(self, trials: Trials, settings: JobSettings) -> None:
        floor, elapsed_s = settings.memory.floor / trials["request_mib"], np.maximum(1, trials["elapsed_s"])
        self._outlooks = _outlooks(trials, MEMORY)
        self._lowest = _lowest(trials, MEMORY, floor, settings.memory.max_cut, settings)
        self._total_mib, self._cpus = trials["request_mib"] * trials["nodes"], trials["cpus"]
        self._held, self._core_s = self._total_mib * elapsed_s, self._cpus * elapsed_s
        self._run_s = pricing.expected_share(_outlooks(trials, TIME)) * trials["request_s"]
        # A killed run may have needed anything up to its request.
        self._need = np.where(trials["is_bound"][:, MEMORY], np.inf, trials["peak"])

    def caps(self, prices: Prices) -> Any:
        cost = pricing.kill_cost(prices, self._total_mib, self._cpus, self._run_s)
        return pricing.best_memory_cap(self._outlooks, self._lowest, cost)

    def offer(self, kill: float, core: float) -> _MemoryOffer:
        held, core_s = self._held, self._core_s
        prices = Prices(kill * float(held.mean()), core * float(held.sum() / core_s.sum()))
        limit, chance = self.caps(prices)
        risk = EXPECTED_WEIGHT * chance + (1 - EXPECTED_WEIGHT) * ((limit < 1) & (self._need > limit * ROUNDING))
        # Where a few jobs hold most of the core-hours, the trials say little about the next such job.
        lost = float((risk @ core_s + np.linalg.norm(core_s) / (1 + core)) / core_s.sum())
        return _MemoryOffer(prices, float((1 - limit - risk) @ held), float(risk.mean()), lost)


def _time_offers(trials: Trials, settings: JobSettings) -> list[_TimeOffer]:
    lowest = _lowest(trials, TIME, settings.time.floor / trials["request_s"], settings.time.max_cut, settings)
    outlooks, overrun = _outlooks(trials, TIME), pricing.OVERRUN_PRICE / max(1, float(trials["elapsed_s"].mean()))
    offers = []
    for prices in (Prices(extension=price, overrun_second=overrun) for price in EXTENSION_PRICES):
        limit, _ = pricing.best_time_cap(outlooks, lowest, trials["request_s"], prices)
        offers.append(_TimeOffer(prices, float((np.minimum(trials["need"][:, TIME], 1) > limit * ROUNDING).mean())))
    return offers
