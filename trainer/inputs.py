"""Turns a submission and its features into what the models read. Training, replay and serving all use this.

A model answers "will use exceed x?". Every size here is a log ratio to the job's own request, and x takes the
values of a ladder: some fixed, some just above what similar jobs used. The tables here say what goes where,
and _describe.c follows them.
"""

from array import array
from math import log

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
)
from feature_store.features import MEMORY, SUMMARY_WIDTH, TIME, WINDOW_RUNS, Field
from feature_store.records import Submission
from feature_store.units import DAY
from trainer import _describe

Floats = NDArray[np.float32]

RUNGS = 24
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
_NEAREST_MAX = _LEVELS.start + 2
DESCRIPTION = slice(_LEVELS.start, _FIXED.stop)
USER_HISTORY = _FIXED.start + len(_NEAREST) - _NEAREST_LEVELS + USER
WIDTH = _FIXED.stop + len(KEY_NAMES) * WINDOW_RUNS

# Inputs are gathered from one vector per job: each key's summaries, then these few numbers.
_STORED = len(KEY_NAMES) * 2 * SUMMARY_WIDTH
_ZERO, _MINUS_REQUEST, _JOB = _STORED, _STORED + 1, _STORED + 3
_VECTOR = _JOB + len(_JOB_WORDS)


def place(resource: int, key: int, field: int) -> int:
    return (2 * key + resource) * SUMMARY_WIDTH + field


def _sources(resource: int) -> list[int]:
    """For each column after the ladder: its place, the runs that its key must have, and where those are counted."""

    def nearest(pairs: list[tuple[Field, int]]) -> list[int]:
        count = place(resource, 0, Field.COUNT)
        return [number for field, runs in pairs for number in (place(resource, 0, field), runs, count)]

    def direct(*places: int) -> list[int]:
        return [number for each in places for number in (each, 0, 0)]

    return [
        *direct(_ZERO, _MINUS_REQUEST + resource),
        *nearest(_NEAREST[:_NEAREST_LEVELS]),
        *direct(*(place(resource, *pair) for pair in _ANCHORS)),
        *nearest(_NEAREST[_NEAREST_LEVELS:]),
        *direct(*(place(resource, *pair) for pair in _CONTEXT), *range(_JOB, _VECTOR)),
        *direct(*(place(resource, key, len(Field) + run) for key in _KEYS for run in range(WINDOW_RUNS))),
    ]


def _origin(resource: int, field: int) -> int:
    """What to subtract from a stored number: 0 for nothing, then the memory request, the time request, the time now."""
    if field == Field.LAST_END:
        return 3
    return 1 + resource if field <= Field.SHORT_NEED or field == Field.LAST_REQUEST or field >= len(Field) else 0


_SOURCES = array("i", _sources(MEMORY) + _sources(TIME)).tobytes()
_KEY_OFFSETS = array("i", [place(0, key, 0) for key in _NARROW_FIRST]).tobytes()
_ORIGINS = bytes(_origin(resource, field) for resource in (MEMORY, TIME) for field in range(SUMMARY_WIDTH))
_ORIGINS *= len(KEY_NAMES)

_USER_LONG_MAX = _LEVELS.start + _DISTANCE_NAMES.index(_words([(USER, Field.LONG_MAX)])[0])
_MAX, _LAST, _MEDIAN, _STEADY_MAX, _HIGH, _BEFORE_LAST = range(_NEAREST_MAX, _NEAREST_MAX + _NEAREST_LEVELS)
USUAL_USE = _MEDIAN
_REQUEST = _LEVELS.start
_MEMORY_SHARES = (0.025, 0.06, 0.11, 0.17, 0.25, 0.35, 0.46, 0.58, 0.7, 0.84, 1, 1.12, 1.28, 1.5, 1.75, 2)
_MEMORY_MARGINS = [(_MAX, 1.05), (_MAX, 1.2), (_MAX, 1.5), (_MAX, 2.2), (_HIGH, 1.05), (_LAST, 1.05)]
_MEMORY_MARGINS += [(_STEADY_MAX, 1.15), (_USER_LONG_MAX, 1.15)]
# Time's fixed rungs lie these fractions of the way from the request down to a minute.
_TIME_DESCENTS = (0, 0.03, 0.07, 0.12, 0.19, 0.27, 0.36, 0.46, 0.57, 0.7, 0.85, 1)
_TIME_MARGINS = [(_LAST, 0.85), (_LAST, 1.03), (_LAST, 1.15), (_LAST, 1.4), (_MAX, 1.05), (_MAX, 1.4)]
_TIME_MARGINS += [(_MEDIAN, 0.85), (_MEDIAN, 1.03), (_MEDIAN, 1.2), (_HIGH, 1.05), (_BEFORE_LAST, 1.03)]
_TIME_MARGINS += [(_STEADY_MAX, 1.05)]
# Each rung is a level, a factor and a descent.
_RUNGS = np.array(
    [
        *((_REQUEST, log(share), 0) for share in _MEMORY_SHARES),
        *((level, log(factor), 0) for level, factor in _MEMORY_MARGINS),
        *((_REQUEST, 0, descent) for descent in _TIME_DESCENTS),
        *((level, log(factor), 0) for level, factor in _TIME_MARGINS),
    ],
    np.float32,
).tobytes()


def describe(job: Submission, summaries: bytes, now: float) -> tuple[bytes, bytes, bytes]:
    """As float32: the job's features, where `place` says, then its row of inputs for memory, and that for time."""
    mib, seconds = (job.memory_mib or UNKNOWN_MIB) * job.nodes, job.time_limit_s or UNLIMITED_S
    return _describe.describe(summaries, _ORIGINS, _SOURCES, _KEY_OFFSETS, _RUNGS, mib, seconds, job.cpus or 1, now)


def inputs_of(rows: bytes) -> Floats:
    """A job's two rows, joined, as an array."""
    return np.ndarray((2, WIDTH), np.float32, rows)
