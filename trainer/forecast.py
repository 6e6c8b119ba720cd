"""What is expected of one job."""

from bisect import bisect_left
from math import exp, log, nan

import numpy as np
from msgspec import Struct

from feature_store.families import EXACT_NAME, FAMILY, FAMILY_REQUEST, USER, USER_REQUEST
from feature_store.features import MEMORY, TIME, Field
from feature_store.records import Submission
from feature_store.units import DAY
from trainer.inputs import LADDER, RUNGS, USUAL_USE, Floats, Summaries, model_inputs, place, relative_features
from trainer.model import Model

RETRY_WITHIN_S = 2 * DAY
STEADY_RUNS, STEADY_SPREAD = 8, log(1.5)
_RISING_FROM = 0.05


class Outlook(Struct, frozen=True, gc=False):
    """One resource. Sizes are multiples of the request, and the same ladder serves for arrays of jobs."""

    ladder: Floats
    chances: Floats

    def chance_above(self, share: float) -> float:
        """The chance of exceeding the highest rung that is not above this multiple of the request."""
        rung = int(self.ladder.searchsorted(share * 1.0001, side="right"))
        return self.chances.item(rung - 1) if rung else 1.0


class Precedent(Struct, frozen=True, gc=False):
    """What the owner's earlier runs show of one resource, apart from any model."""

    user_runs: int
    family_runs: int
    # The largest recent use by the family, as a multiple of this request; NaN with no runs.
    family_max: float
    # The same over two months, if enough runs with this name and request all used much the same; else NaN.
    steady_max: float
    # The family has runs that succeeded, but accounting measured none of them well enough.
    unmeasured: bool
    overused: bool
    # How many of the latest runs with this name and request Slurm proved short, and what they need.
    proven_short: int
    short_need: float
    raise_failed: bool
    # The last run of this name failed, and this request is larger.
    retry: bool


class Forecast(Struct, frozen=True, gc=False):
    memory: Outlook | None
    time: Outlook | None
    memory_precedent: Precedent
    time_precedent: Precedent
    caps_failing: bool
    # Since the last known run of this exact name ended; NaN if there is none.
    name_idle_s: float
    inputs: Floats


def forecast(job: Submission, summaries: Summaries, model: Model | None, now: float) -> Forecast:
    features = relative_features(job, summaries, now)
    inputs = model_inputs(features, job.time_limit_s)
    memory = time = None
    if model:
        ladders, chances = np.exp(inputs[:, LADDER]), model.chances(inputs)
        memory = Outlook(ladders[MEMORY], chances[MEMORY]) if model.classifiers[MEMORY] else None
        time = Outlook(ladders[TIME], chances[TIME]) if model.classifiers[TIME] else None
    of_memory, of_time = map(_precedent, features.take(_PRECEDENT_AT).tolist())
    caps_failing, name_idle_s = bool(features.item(_CAPS_FAILING_AT)), -features.item(_NAME_END_AT)
    return Forecast(memory, time, of_memory, of_time, caps_failing, name_idle_s, inputs)


_PRECEDENT_FIELDS = [
    (USER, Field.COUNT),
    *((key, Field.OVERUSED) for key in (USER, FAMILY, USER_REQUEST)),
    *((FAMILY, field) for field in (Field.COUNT, Field.MAX, Field.LONG_MAX, Field.FAILED_SHARE, Field.RAISE_FAILED)),
    *((FAMILY_REQUEST, field) for field in (Field.COUNT, Field.SPREAD, Field.PROVEN_SHORT, Field.SHORT_NEED)),
    *((EXACT_NAME, field) for field in (Field.LAST_FAILED, Field.LAST_END, Field.LAST_REQUEST)),
]
_PRECEDENT_AT = np.array([[place(resource, *pair) for pair in _PRECEDENT_FIELDS] for resource in (MEMORY, TIME)])
_CAPS_FAILING_AT, _NAME_END_AT = place(MEMORY, FAMILY, Field.CAPS_FAILING), place(TIME, EXACT_NAME, Field.LAST_END)


def _precedent(values: list[float]) -> Precedent:
    user_runs, *overused = values[:4]
    family_runs, family_max, long_max, failed_share, raise_failed = values[4:9]
    request_runs, spread, proven_short, short_need, last_failed, last_end, last_request = values[9:]
    return Precedent(
        user_runs=int(user_runs),
        family_runs=int(family_runs),
        family_max=exp(family_max),
        steady_max=exp(long_max) if request_runs >= STEADY_RUNS and spread <= STEADY_SPREAD else nan,
        unmeasured=not family_runs and failed_share < 1,
        overused=any(overused),
        proven_short=int(proven_short),
        short_need=exp(short_need),
        raise_failed=bool(raise_failed),
        retry=bool(last_failed) and last_end > -RETRY_WITHIN_S and last_request < -_RISING_FROM,
    )


# Matrices that take a ladder to its intervals: below the first rung, between rungs, and above the last.
_DROP = (np.eye(RUNGS, RUNGS + 1, 1) - np.eye(RUNGS, RUNGS + 1)).astype(np.float32)
_CERTAIN = np.eye(1, RUNGS + 1, dtype=np.float32)[0]
_MIDDLE = np.abs(_DROP) / np.float32(2)
_MIDDLE[0, 0] = _MIDDLE[-1, -1] = 1


def distribution(outlook: Outlook) -> tuple[Floats, Floats]:
    """Typical sizes, one for each interval of the ladder, and the chance of each."""
    # Use below the lowest rung is taken to lie a factor e under it.
    return np.exp(np.log(outlook.ladder) @ _MIDDLE - _CERTAIN), outlook.chances @ _DROP + _CERTAIN


def quantile(outlook: Outlook, inputs: Floats, share: float) -> float:
    """The multiple of the request that `share` of such jobs stay within, or the top of the ladder."""
    sizes, within = np.log(outlook.ladder).tolist(), [0, *(1 - outlook.chances).tolist()]
    usual = inputs.item(USUAL_USE)
    sizes.insert(0, min(sizes[0] - 2, usual - 0.1))
    # Rungs are far apart. Between the two around what similar jobs usually use, that marks the middle.
    if usual < sizes[-1]:
        above = bisect_left(sizes, usual)
        sizes.insert(above, usual)
        within.insert(above, (within[above - 1] + within[above]) / 2)
    return exp(float(np.interp(share, within, sizes)))
