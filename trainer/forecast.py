"""What is expected of one job."""

import struct
from collections.abc import Callable
from itertools import pairwise
from math import exp, log, nan

from msgspec import Struct

from feature_store.families import EXACT_NAME, FAMILY, FAMILY_REQUEST, USER, USER_REQUEST, keys_of
from feature_store.features import MEMORY, TIME, Field
from feature_store.records import Submission
from feature_store.units import DAY
from trainer.inputs import describe, place
from trainer.model import Model
from trainer.outlook import Outlook

RETRY_WITHIN_S = 2 * DAY
STEADY_RUNS, STEADY_SPREAD = 8, log(1.5)
_RISING_FROM = 0.05


class Precedent(Struct, frozen=True, gc=False):
    """What the owner's earlier runs show of one resource, apart from any model."""

    user_runs: float
    family_runs: float
    # The largest recent use by the family, as a multiple of this request; NaN with no runs.
    family_max: float
    # The same over two months, if enough runs with this name and request all used much the same; else NaN.
    steady_max: float
    # The family has runs that succeeded, but accounting measured none of them well enough.
    unmeasured: bool
    overused: bool
    # How many of the latest runs with this name and request Slurm proved short, and what they need.
    proven_short: float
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
    # The key of this exact name, and the time since its last known run ended; NaN if there is none.
    name_key: int
    name_idle_s: float
    # What the model read, for `inputs_of`.
    rows: bytes


def forecast(
    job: Submission, summaries_of: Callable[[tuple[int, ...]], bytes], model: Model | None, now: float
) -> Forecast:
    keys = keys_of(job)
    features, memory_row, time_row = describe(job, summaries_of(keys), now)
    of_memory, of_time = model.classifiers if model else (None, None)
    caps_failing, name_end = _read_job_facts(features)
    return Forecast(
        of_memory.outlook(memory_row) if of_memory else None,
        of_time.outlook(time_row) if of_time else None,
        _precedent(_read_memory_facts(features)),
        _precedent(_read_time_facts(features)),
        caps_failing != 0,
        keys[EXACT_NAME],
        -name_end,
        memory_row + time_row,
    )


def _reader(places: list[int]) -> Callable[[bytes], tuple[float, ...]]:
    """Picks the features at these places, which must rise."""
    gaps = (4 * (later - earlier - 1) for earlier, later in pairwise([-1, *places]))
    return struct.Struct("".join(f"{gap}xf" for gap in gaps)).unpack_from


# The arguments of _precedent.
_FACTS = {
    USER: (Field.COUNT, Field.OVERUSED),
    USER_REQUEST: (Field.OVERUSED,),
    FAMILY: (Field.MAX, Field.LONG_MAX, Field.COUNT, Field.FAILED_SHARE, Field.OVERUSED, Field.RAISE_FAILED),
    EXACT_NAME: (Field.LAST_REQUEST, Field.LAST_END, Field.LAST_FAILED),
    FAMILY_REQUEST: (Field.SHORT_NEED, Field.SPREAD, Field.COUNT, Field.PROVEN_SHORT),
}
_read_memory_facts, _read_time_facts = (
    _reader([place(resource, key, field) for key, fields in _FACTS.items() for field in fields])
    for resource in (MEMORY, TIME)
)
_read_job_facts = _reader([place(MEMORY, FAMILY, Field.CAPS_FAILING), place(TIME, EXACT_NAME, Field.LAST_END)])


def _precedent(facts: tuple[float, ...]) -> Precedent:
    (
        user_runs, overused_by_user,
        overused_by_request,
        family_max, long_max, family_runs, failed_share, overused_by_family, raise_failed,
        last_request, last_end, last_failed,
        short_need, spread, request_runs, proven_short,
    ) = facts  # fmt: skip
    steady_max = exp(long_max) if request_runs >= STEADY_RUNS and spread <= STEADY_SPREAD else nan
    unmeasured = not family_runs and failed_share < 1
    overused = overused_by_user + overused_by_family + overused_by_request > 0
    retry = last_failed > 0 and last_end > -RETRY_WITHIN_S and last_request < -_RISING_FROM
    return Precedent(
        user_runs,
        family_runs,
        exp(family_max),
        steady_max,
        unmeasured,
        overused,
        proven_short,
        exp(short_need),
        raise_failed > 0,
        retry,
    )
