"""Turns a submission and its features into what the models read. Training, replay and serving all use this.

A model answers "will use exceed x?". Every size here is a log ratio to the job's own request, and x takes the
values of a ladder: some fixed, some just above what similar jobs used.
"""

from math import log
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from feature_store.families import (
    EXACT_NAME,
    FAMILY,
    FAMILY_REQUEST,
    KEY_NAMES,
    USER,
    USER_CPUS,
    USER_REQUEST,
    keys_of,
)
from feature_store.features import MEMORY, NO_SUMMARY, SUMMARY_WIDTH, TIME, WINDOW_RUNS, Field
from feature_store.records import Submission
from feature_store.units import DAY, MINUTE

Floats = NDArray[np.float32]

RUNGS = 16
# Stand-ins for a request that is unlimited or unknown. Such a request is never changed.
UNLIMITED_S, UNKNOWN_MIB = 7 * DAY, 1024

_KEYS = range(len(KEY_NAMES))
_NARROW_FIRST = [FAMILY_REQUEST, EXACT_NAME, FAMILY, USER_REQUEST, USER_CPUS, USER]
_WORDS = {
    Field.LAST: "last use",
    Field.BEFORE_LAST: "use before last",
    Field.MEDIAN: "median use",
    Field.HIGH: "80th percentile of use",
    Field.MAX: "largest recent use",
    Field.LONG_MAX: "largest use in two months",
    Field.LAST_REQUEST: "last request",
    Field.LAST_RATIO: "last share of the request used",
    Field.MEAN_RATIO: "mean share of the request used",
    Field.MAX_RATIO: "largest recent share of the request used",
    Field.LONG_MAX_RATIO: "largest share of the request used in two months",
    Field.SPREAD: "range of use",
    Field.UPPER_SPREAD: "range of use above the median",
    Field.COUNT: "number of runs",
    Field.LAST_END: "time since the last run",
    Field.FAILED_SHARE: "share of runs that failed",
    Field.LAST_FAILED: "whether the last run failed",
}
# Each of these comes from the narrowest key that has the given number of runs.
_NEAREST = [
    (Field.MAX, 1),
    (Field.LAST, 1),
    (Field.MEDIAN, 3),
    (Field.MAX, 5),
    (Field.HIGH, 3),
    (Field.BEFORE_LAST, 2),
    (Field.UPPER_SPREAD, 2),
    (Field.SPREAD, 2),
    (Field.COUNT, 1),
]
_NEAREST_LEVELS = 6
_ANCHORS = [(key, field) for field in (Field.LAST, Field.MEDIAN, Field.MAX) for key in _KEYS]
_ANCHORS += [(key, Field.LONG_MAX) for key in (USER, FAMILY, USER_REQUEST)]
_ANCHORS += [(USER, Field.MAX_RATIO), (USER, Field.LAST_RATIO), (USER, Field.LONG_MAX_RATIO)]
_ANCHORS += [(FAMILY, Field.LONG_MAX_RATIO)]
_CONTEXT = [(key, field) for field in (Field.COUNT, Field.SPREAD, Field.LAST_END, Field.MEAN_RATIO) for key in _KEYS]
_CONTEXT += [(key, Field.MEDIAN) for key in (USER, FAMILY)]
_CONTEXT += [
    (key, field) for field in (Field.FAILED_SHARE, Field.LAST_FAILED) for key in (USER, FAMILY, FAMILY_REQUEST)
]
_CONTEXT += [(key, Field.LAST_REQUEST) for key in (USER, FAMILY)]
_JOB_WORDS = ["memory requested", "time requested", "CPUs", "memory requested per CPU"]


def _words(pairs: list[tuple[int, Field]]) -> list[str]:
    return [f"{_WORDS[field]} ({KEY_NAMES[key]})" for key, field in pairs]


_NEAREST_WORDS = [f"{_WORDS[field]} (most similar jobs)" for field, _ in _NEAREST]
# The columns that rise with x come first: the chance of exceeding x may only fall with each of them.
RESTATING_NAMES = ("share of the request", "size of the limit")
_DISTANCE_NAMES = [*RESTATING_NAMES, *_NEAREST_WORDS[:_NEAREST_LEVELS], *_words(_ANCHORS)]
RISING_NAMES = [
    *_DISTANCE_NAMES,
    *["margin over the largest use, against its range"] * 2,
    *(f"share of runs that would have fitted ({name})" for name in KEY_NAMES),
]
COLUMN_NAMES = [*RISING_NAMES, *_NEAREST_WORDS[_NEAREST_LEVELS:], *_words(_CONTEXT), *_JOB_WORDS]

# One resource's inputs are one row: the ladder, the levels that x is measured from, context, then the windows.
LADDER = slice(0, RUNGS)
_LEVELS = slice(LADDER.stop, LADDER.stop + len(_DISTANCE_NAMES))
_FIXED = slice(_LEVELS.stop, _LEVELS.stop + len(COLUMN_NAMES) - len(RISING_NAMES))
_WINDOWS = slice(_FIXED.stop, _FIXED.stop + len(KEY_NAMES) * WINDOW_RUNS)
_NEAREST_MAX = _LEVELS.start + 2
_COUNTS = slice(_FIXED.start + 3, _FIXED.start + 3 + len(KEY_NAMES))
DESCRIPTION = slice(_LEVELS.start, _FIXED.stop)
USER_HISTORY = _COUNTS.start + USER

# Inputs are gathered from one vector per job: each key's summaries, then these few numbers.
_STORED = len(KEY_NAMES) * 2 * SUMMARY_WIDTH
_ZERO, _MINUS_REQUEST, _JOB = _STORED, _STORED + 1, _STORED + 3
_VECTOR = _JOB + len(_JOB_WORDS)


def place(resource: int, key: int, field: int) -> int:
    return (2 * key + resource) * SUMMARY_WIDTH + field


def _gather(resource: int) -> list[int]:
    nearest = [place(resource, 0, field) for field, _ in _NEAREST]
    return [
        *[_ZERO] * (RUNGS + 1),
        _MINUS_REQUEST + resource,
        *nearest[:_NEAREST_LEVELS],
        *(place(resource, *pair) for pair in _ANCHORS),
        *nearest[_NEAREST_LEVELS:],
        *(place(resource, *pair) for pair in _CONTEXT),
        *range(_JOB, _VECTOR),
        *(place(resource, key, len(Field) + run) for key in _KEYS for run in range(WINDOW_RUNS)),
    ]


_GATHER = np.array([_gather(MEMORY), _gather(TIME)])
_NEAREST_AT = np.array([*range(_NEAREST_MAX, _NEAREST_MAX + _NEAREST_LEVELS), *range(_FIXED.start, _FIXED.start + 3)])
_COUNT_AT = np.array([[[place(resource, key, Field.COUNT) for key in _NARROW_FIRST]] for resource in (MEMORY, TIME)])
_RUNS_NEEDED = np.array([[runs] * (len(KEY_NAMES) - 1) + [0] for _, runs in _NEAREST], np.float32)
_KEY_OFFSET = np.array([place(0, key, 0) for key in _NARROW_FIRST])

# What to subtract from each place: nothing, the memory request, the time request or the time now.
_ORIGIN = np.zeros(_STORED, np.intp)
for _key in _KEYS:
    for _resource in (MEMORY, TIME):
        _row = _ORIGIN[place(_resource, _key, 0) : place(_resource, _key, SUMMARY_WIDTH)]
        _row[: Field.SHORT_NEED + 1] = _row[Field.LAST_REQUEST] = _row[len(Field) :] = 1 + _resource
        _row[Field.LAST_END] = 3

_USER_LONG_MAX = _LEVELS.start + _DISTANCE_NAMES.index(_words([(USER, Field.LONG_MAX)])[0])
_MAX, _LAST, _MEDIAN, _STEADY_MAX, _HIGH, _BEFORE_LAST = range(_NEAREST_MAX, _NEAREST_MAX + _NEAREST_LEVELS)
USUAL_USE = _MEDIAN
_NOTHING = _LEVELS.start
# Each rung is a level times a factor.
_MEMORY_RUNGS = [(_NOTHING, share) for share in (0.03, 0.07, 0.14, 0.25, 0.37, 0.5, 0.65, 0.82, 1, 1.25, 1.6, 2)]
_MEMORY_RUNGS += [(_MAX, 1.1), (_MAX, 1.5), (_STEADY_MAX, 1.2), (_USER_LONG_MAX, 1.15)]
_TIME_RUNGS = [(_NOTHING, 1.0)] * 9
_TIME_RUNGS += [(_LAST, 1.03), (_LAST, 1.3), (_MAX, 1.05), (_MEDIAN, 1.03), (_MEDIAN, 1.2), (_HIGH, 1.05)]
_TIME_RUNGS += [(_BEFORE_LAST, 1.03)]
# Time's fixed rungs lie these fractions of the way from the request down to a minute.
_TIME_DESCENT = np.array([0, 0.08, 0.18, 0.3, 0.42, 0.55, 0.7, 0.85, 1] + [0] * 7, np.float32)
_RUNG_LEVELS = np.array([[level for level, _ in _MEMORY_RUNGS], [_WINDOWS.stop + level for level, _ in _TIME_RUNGS]])
_RUNG_FACTORS = np.log([[factor for _, factor in rungs] for rungs in (_MEMORY_RUNGS, _TIME_RUNGS)]).astype(np.float32)
_TOP_RUNG = np.array([[log(2)], [0]], np.float32)

_RECENCY = (0.85 ** np.arange(WINDOW_RUNS)).astype(np.float32)
_RECENCY_TOTALS = np.concatenate([[0], _RECENCY.cumsum()]).astype(np.float32) + np.float32(0.5)


class Summaries(Protocol):
    def get(self, key: int, default: bytes, /) -> bytes: ...


def relative_features(job: Submission, summaries: Summaries, now: float) -> Floats:
    """The job's features as one vector. `place` says where each is."""
    memory, time, cpus = log(reference_mib(job)), log(job.time_limit_s or UNLIMITED_S), log(job.cpus or 1)
    stored = np.frombuffer(b"".join([summaries.get(key, NO_SUMMARY) for key in keys_of(job)]), "<f4")
    numbers = np.array([0, memory, time, now, 0, -memory, -time, memory, time, cpus, memory - cpus], np.float32)
    return np.concatenate([stored - numbers.take(_ORIGIN), numbers[4:]])


def reference_mib(job: Submission) -> float:
    return (job.memory_mib or UNKNOWN_MIB) * job.nodes


def model_inputs(features: Floats, time_limit_s: int | None) -> Floats:
    """One row for memory and one for time."""
    nearest_key = (features.take(_COUNT_AT) >= _RUNS_NEEDED).argmax(2)
    gather = _GATHER.copy()
    gather[:, _NEAREST_AT] += _KEY_OFFSET.take(nearest_key)
    inputs: Floats = features.take(gather)
    minutes = (time_limit_s or UNLIMITED_S) / MINUTE
    ladder = inputs.take(_RUNG_LEVELS) + _RUNG_FACTORS
    # Slurm counts whole minutes. fmin also moves a rung with no level to the top.
    in_minutes = np.exp(ladder[TIME] + (1 - _TIME_DESCENT) * np.float32(log(minutes)))
    ladder[TIME] = np.log(np.ceil(in_minutes * np.float32(0.99999)) / np.float32(minutes))
    np.fmin(ladder, _TOP_RUNG, out=ladder)
    ladder.sort()
    inputs[:, LADDER] = ladder
    return inputs


def model_rows(inputs: Floats, x: Floats) -> Floats:
    """For inputs (n, width) and values of x (n, rungs), the rows (n, rungs, columns) that a model scores."""
    rows = np.empty((*x.shape, len(COLUMN_NAMES)), np.float32)
    distances, rising = len(_DISTANCE_NAMES), len(RISING_NAMES)
    np.subtract(x[:, :, None], inputs[:, None, _LEVELS], out=rows[:, :, :distances])
    spreads = inputs[:, None, _FIXED.start : _FIXED.start + 2] + np.float32(0.02)
    spreads[:, :, 1] /= np.sqrt(inputs[:, None, _FIXED.start + 2] + np.float32(0.5))
    np.divide(rows[:, :, 2:3], spreads, out=rows[:, :, distances : distances + 2])
    fitted = (inputs[:, None, _WINDOWS] <= x[:, :, None]).reshape(-1, WINDOW_RUNS).astype(np.float32) @ _RECENCY
    totals = _RECENCY_TOTALS.take(inputs[:, None, _COUNTS].astype(np.intp))
    np.divide(fitted.reshape(*x.shape, -1) + np.float32(0.25), totals, out=rows[:, :, distances + 2 : rising])
    rows[:, :, rising:] = inputs[:, None, _FIXED]
    return rows
