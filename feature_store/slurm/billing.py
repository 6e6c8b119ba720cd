"""Limits on what a job is billed, which tie its memory to its CPUs and its time.

A bill is known only within a range, because the hook counts no GRES or licences and Slurm has yet to pick the
nodes. A raise must fit at the top of the range. A request that fits only lower down may or may not be one that
Slurm would hold, so it stays as it is. Memory here is MiB for the whole job.
"""

from collections.abc import Sequence
from math import floor, inf, sqrt

from msgspec import Struct
from msgspec.structs import replace

from feature_store.units import MINUTE

_ROUNDING = 1e-6


class Weights(Struct, frozen=True, omit_defaults=True):
    """A partition's TRESBillingWeights."""

    per_cpu: float = 0
    per_mib: float = 0
    per_node: float = 0
    # With MAX_TRES or MAX_TRES_GRES, only the largest of those three terms is billed.
    largest_only: bool = False
    # The bill for every GRES in the partition, which is the most that one job's can add.
    all_gres: float = 0
    # Licences or burst buffers are billed, and any job may have them.
    bills_unseen: bool = False

    def base(self, cpus: int, nodes: int) -> float:
        """The bill without memory."""
        terms = (self.per_cpu * cpus, self.per_node * nodes)
        return max(terms) if self.largest_only else sum(terms)

    def bill(self, base: float, mib: float) -> float:
        for_memory = self.per_mib and self.per_mib * mib
        return max(base, for_memory) if self.largest_only else base + for_memory

    def mib_at(self, base: float, bill: float) -> float:
        """The memory with which the bill reaches this figure; 0 if it does without any."""
        return 0 if base >= bill else (bill if self.largest_only else bill - base) / self.per_mib


MEMORY_ALONE = Weights(per_mib=1)


class TresLimits(Struct, frozen=True, omit_defaults=True):
    """One QOS's or association's limits on one TRES. None is no limit."""

    most: float | None = None
    most_per_node: float | None = None
    least: float = 0
    most_minutes: float | None = None
    # Slurm holds a job that would overdraw an allocation, and what is left of it is not known here.
    has_quota: bool = False

    def scaled(self, limit_factor: float, usage_factor: float) -> "TresLimits":
        return replace(
            self,
            most=self.most and self.most * limit_factor,
            most_per_node=self.most_per_node and self.most_per_node * limit_factor,
            most_minutes=self.most_minutes and self.most_minutes * limit_factor / usage_factor,
        )


class Charge(Struct, frozen=True, gc=False):
    """How one job is billed in one partition."""

    weights: Weights
    nodes: int
    least_base: float
    most_base: float
    # The most that GRES and licences may add.
    uncounted: float
    # How many times its request's memory the job may hold, once it has whole cores or more nodes.
    memory_growth: float


class Room(Struct, frozen=True, gc=False):
    time_s: float
    time_is_fixed: bool
    least_mib: float
    most_mib: float


def room_under(
    charges: Sequence[tuple[Charge, TresLimits]], mib: float | None, asked_s: int | None, time_s: float, fixed: bool
) -> Room:
    """Any memory in the room may go with any time in it. `time_s` and `fixed` come from the other limits.

    Without a request, as for a job that is being restored, only what Slurm is sure to refuse is ruled out.
    """
    for charge, limits in charges:
        if limits.most_minutes is not None:
            sure_s, possible_s = _time_room(charge, limits.most_minutes, mib)
            if asked_s is None or asked_s > sure_s:
                time_s, fixed = min(time_s, possible_s, asked_s or inf), True
            else:
                # Memory may be raised too, so each gets the same factor of what is spare.
                time_s = min(time_s, sqrt(asked_s * sure_s) if charge.weights.per_mib else sure_s)
    longest_s = asked_s and (asked_s if fixed else max(asked_s, time_s))
    least_mib, most_mib = 0.0, inf
    for charge, limits in charges:
        if charge.weights.per_mib:
            sure_mib, possible_mib = _memory_room(charge, limits, longest_s)
            least_mib = max(least_mib, charge.weights.mib_at(charge.least_base, limits.least))
            if mib is None or mib > sure_mib:
                most_mib, least_mib = min(most_mib, possible_mib, mib or inf), max(least_mib, (mib or 0) - 0.5)
            else:
                most_mib = min(most_mib, sure_mib)
    return Room(time_s=time_s, time_is_fixed=fixed, least_mib=least_mib, most_mib=most_mib)


def _time_room(charge: Charge, minutes: float, mib: float | None) -> tuple[float, float]:
    """The longest time that surely fits, and the longest that may. Slurm drops a bill's fraction."""
    most = charge.weights.bill(charge.most_base, (mib or inf) * charge.memory_growth) + charge.uncounted
    least = charge.weights.bill(charge.least_base, mib or 0)
    sure_s = 0 if most == inf else minutes * MINUTE / floor(most + _ROUNDING) if most + _ROUNDING >= 1 else inf
    return sure_s, minutes * MINUTE / floor(least) if least >= 1 else inf


def _memory_room(charge: Charge, limits: TresLimits, longest_s: float | None) -> tuple[float, float]:
    """The most memory that surely fits, and the most that may."""
    weights, bills = charge.weights, [limits.most, limits.most_per_node and limits.most_per_node * charge.nodes]
    if longest_s and limits.most_minutes is not None:
        bills.append(limits.most_minutes * MINUTE / longest_s)
    sure = possible = inf
    if known := [bill for bill in bills if bill is not None]:
        # Slurm drops the fraction, so anything below the next whole number passes.
        refused_at = floor(min(known) + _ROUNDING) + 1 - _ROUNDING
        sure = weights.mib_at(charge.most_base, refused_at - charge.uncounted)
        possible = weights.mib_at(charge.least_base, refused_at)
    if limits.has_quota:
        # Only memory that leaves the bill as it is.
        sure = min(sure, charge.least_base / weights.per_mib if weights.largest_only else 0)
    return sure / charge.memory_growth, possible
