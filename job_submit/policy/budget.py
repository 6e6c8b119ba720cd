"""Sets the prices of risk from the admin's budget.

Every pair of prices is tried on the model's recent out-of-sample forecasts, and the pair that saves most within
the budget wins. What has really been spent lately then tightens or loosens that budget.
"""

from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from feature_store.resource import MEMORY, TIME, Resource
from job_submit.config.settings import JobSettings
from job_submit.policy import pricing
from job_submit.policy.outcomes import Spending
from job_submit.policy.pricing import Prices
from job_submit.policy.size_classes import learn_size_classes
from trainer.model.curve import ROUNDING
from trainer.training.held_out import HeldOut, curves_of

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
# Kills are rare and lumpy, so a held-out job's risk is this much what was expected of it, and the rest what happened.
EXPECTED_WEIGHT = 0.85


class MemoryOffer(Struct, frozen=True, kw_only=True):
    prices: Prices
    saving: float
    killed: float
    lost: float


class TimeOffer(Struct, frozen=True, kw_only=True):
    prices: Prices
    extended: float


class PriceList(Struct, frozen=True, kw_only=True, tag=True):
    """What each price would have saved and cost on a model's held-out jobs."""

    # For each price of a core-second, an offer for each price of a kill.
    memory: list[list[MemoryOffer]] = []
    time: list[TimeOffer] = []
    size_classes_mib: tuple[int, ...] = ()

    def prices(self, spent: Spending, settings: JobSettings) -> Prices:
        if spent.passes_memory_budget(settings):
            return Prices()
        memory, time = settings.memory, settings.time
        killed, lost = _aim(memory.max_killed, spent.killed_share), _aim(memory.max_core_hours_lost, spent.lost_share)
        extended = min(time.max_extended, 3 * time.max_extended - 2 * spent.extended_share)
        of_time = next((offer.prices for offer in self.time if offer.extended < extended), Prices())
        return replace(
            self.memory_prices(killed, lost),
            extension=of_time.extension,
            overrun_second=of_time.overrun_second,
            size_classes_mib=self.size_classes_mib,
            kills_allowed=int(memory.max_killed * max(LEAST_JOBS, spent.measured_jobs)),
            kills_left=int(memory.max_killed * spent.measured_jobs) - spent.killed,
            core_seconds_left=memory.max_core_hours_lost * spent.core_seconds - spent.core_seconds_lost,
        )

    def memory_prices(self, killed: float, lost: float) -> Prices:
        """Each price answers to its own budget. Letting one stand in for the other misprices the next large job."""
        for offers in self.memory:
            allowed = [offer for offer in offers if offer.killed < killed]
            if allowed:
                enough = min(allowed[0].saving, NEARLY_BEST * allowed[0].saving)
                safest = [offer for offer in allowed if offer.saving >= enough][-1]
                if safest.lost < lost:
                    return safest.prices
        return Prices()


def price_list(jobs: HeldOut, settings: JobSettings, node_mib: float | None = None) -> PriceList:
    listed, measured = PriceList(time=_time_offers(jobs, settings) if len(jobs) else []), jobs[~np.isnan(jobs["peak"])]
    if not len(measured):
        return listed
    tried, memory = _MeasuredJobs(measured, settings), settings.memory
    listed = replace(listed, memory=[[tried.offer(kill, core) for kill in KILL_PRICES] for core in CORE_PRICES])
    shares, _ = tried.caps(listed.memory_prices(memory.max_killed, memory.max_core_hours_lost))
    caps_mib, seconds = (shares * measured["request_mib"])[shares < 1], measured["elapsed_s"][shares < 1]
    return replace(listed, size_classes_mib=learn_size_classes(caps_mib, seconds, memory.size_classes, node_mib))


def _aim(budget: float, spent: float) -> float:
    target = TARGET * budget
    return min(max(target + GAIN * (target - spent), LEAST_AIM * budget), MOST_AIM * budget)


def _lowest(jobs: HeldOut, resource: Resource, floor: Any, max_cut: float, settings: JobSettings) -> Any:
    eligible = jobs["user_runs"][:, resource] >= settings.min_history
    return np.where(eligible, np.maximum(floor, 1 - max_cut), 1)[:, None]


class _MeasuredJobs:
    def __init__(self, jobs: HeldOut, settings: JobSettings) -> None:
        floor, elapsed_s = settings.memory.floor / jobs["request_mib"], np.maximum(1, jobs["elapsed_s"])
        self._curves = curves_of(jobs, MEMORY)
        self._lowest = _lowest(jobs, MEMORY, floor, settings.memory.max_cut, settings)
        self._total_mib, self._cpus = jobs["request_mib"] * jobs["nodes"], jobs["cpus"]
        self._held, self._core_s = self._total_mib * elapsed_s, self._cpus * elapsed_s
        self._run_s = pricing.expected_share(curves_of(jobs, TIME)) * jobs["request_s"]
        # A killed run may have needed anything up to its request.
        self._need = np.where(jobs["is_bound"][:, MEMORY], np.inf, jobs["peak"])

    def caps(self, prices: Prices) -> Any:
        cost = pricing.kill_cost(prices, self._total_mib, self._cpus, self._run_s)
        return pricing.best_memory_cap(self._curves, self._lowest, cost[:, None])

    def offer(self, kill: float, core: float) -> MemoryOffer:
        held, core_s = self._held, self._core_s
        prices = Prices(kill=kill * float(held.mean()), core_second=core * float(held.sum() / core_s.sum()))
        limit, chance = self.caps(prices)
        risk = EXPECTED_WEIGHT * chance + (1 - EXPECTED_WEIGHT) * ((limit < 1) & (self._need > limit * ROUNDING))
        # Where a few jobs hold most of the core-hours, they say little about the next such job.
        lost = float((risk @ core_s + np.linalg.norm(core_s) / (1 + core)) / core_s.sum())
        return MemoryOffer(prices=prices, saving=float((1 - limit - risk) @ held), killed=float(risk.mean()), lost=lost)


def _time_offers(jobs: HeldOut, settings: JobSettings) -> list[TimeOffer]:
    lowest = _lowest(jobs, TIME, settings.time.floor / jobs["request_s"], settings.time.max_cut, settings)
    curves, overrun = curves_of(jobs, TIME), pricing.OVERRUN_PRICE / max(1, float(jobs["elapsed_s"].mean()))
    offers = []
    for prices in (Prices(extension=price, overrun_second=overrun) for price in EXTENSION_PRICES):
        limit = pricing.best_time_cap(curves, lowest, jobs["request_s"][:, None], prices)
        offers.append(
            TimeOffer(prices=prices, extended=float((np.minimum(jobs["need"][:, TIME], 1) > limit * ROUNDING).mean()))
        )
    return offers
