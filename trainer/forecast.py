"""What is expected of one job."""

from math import exp, log, nan
from operator import itemgetter

from msgspec import Struct

from feature_store.families import EXACT_NAME, FAMILY, FAMILY_REQUEST, USER, USER_REQUEST
from feature_store.features import MEMORY, TIME, Field
from feature_store.records import Submission
from feature_store.units import DAY
from trainer.inputs import Floats, Summaries, model_inputs, place, relative_features
from trainer.model import Model
from trainer.outlook import Outlook

RETRY_WITHIN_S = 2 * DAY
STEADY_RUNS, STEADY_SPREAD = 8, log(1.5)
_RISING_FROM = 0.05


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
    of_memory, of_time = model.classifiers if model else (None, None)
    memory = of_memory.outlook(inputs[MEMORY]) if of_memory else None
    time = of_time.outlook(inputs[TIME]) if of_time else None
    values = memoryview(features).cast("f")
    precedents = _precedent(_OF_MEMORY(values)), _precedent(_OF_TIME(values))
    return Forecast(memory, time, *precedents, bool(values[_CAPS_FAILING_AT]), -values[_NAME_END_AT], inputs)


_PRECEDENT_FIELDS = [
    (USER, Field.COUNT),
    *((key, Field.OVERUSED) for key in (USER, FAMILY, USER_REQUEST)),
    *((FAMILY, field) for field in (Field.COUNT, Field.MAX, Field.LONG_MAX, Field.FAILED_SHARE, Field.RAISE_FAILED)),
    *((FAMILY_REQUEST, field) for field in (Field.COUNT, Field.SPREAD, Field.PROVEN_SHORT, Field.SHORT_NEED)),
    *((EXACT_NAME, field) for field in (Field.LAST_FAILED, Field.LAST_END, Field.LAST_REQUEST)),
]
_OF_MEMORY, _OF_TIME = (itemgetter(*(place(each, *pair) for pair in _PRECEDENT_FIELDS)) for each in (MEMORY, TIME))
_CAPS_FAILING_AT, _NAME_END_AT = place(MEMORY, FAMILY, Field.CAPS_FAILING), place(TIME, EXACT_NAME, Field.LAST_END)


def _precedent(values: tuple[float, ...]) -> Precedent:
    user_runs, by_user, by_family, by_request, family_runs, family_max, long_max, failed_share = values[:8]
    raise_failed, request_runs, spread, proven_short, short_need, last_failed, last_end, last_request = values[8:]
    return Precedent(
        user_runs=int(user_runs),
        family_runs=int(family_runs),
        family_max=exp(family_max),
        steady_max=exp(long_max) if request_runs >= STEADY_RUNS and spread <= STEADY_SPREAD else nan,
        unmeasured=not family_runs and failed_share < 1,
        overused=by_user + by_family + by_request > 0,
        proven_short=int(proven_short),
        short_need=exp(short_need),
        raise_failed=raise_failed > 0,
        retry=last_failed > 0 and last_end > -RETRY_WITHIN_S and last_request < -_RISING_FROM,
    )
