"""What is known of the runs under one key: a window of the latest, and the summary of it that models read.

Sizes are natural logarithms: of seconds, and of MiB for the whole job, because the hook often cannot know how
many nodes a job will get. Merging is commutative and idempotent, so the order of ingest does not matter.
_windows.c does the merging and summarising, and shares the layouts below.
"""

import struct
from collections.abc import Iterable, Sequence
from enum import IntEnum
from math import log, nan
from zlib import crc32

from feature_store._windows import merged, summarise
from feature_store.records import Run

WINDOW_RUNS = 16
MEMORY, TIME = 0, 1
FAILURES_TO_BLAME_CAPS = 3
# What a killed run is taken to need, and the margin over a measured need.
AFTER_KILL, AFTER_OVERUSE = log(1.5), log(1.05)
# Page cache and rounding bring a peak to the request without the job's needing more.
OVERUSE_FROM = 1.02
FILLED_FROM = 0.95


class Field(IntEnum):
    """A summary holds these for each resource, then the window's values, newest first and padded with infinity."""

    # Levels.
    LAST = 0
    BEFORE_LAST = 1
    MEDIAN = 2
    HIGH = 3
    MAX = 4
    LONG_MAX = 5
    SHORT_NEED = 6
    # Ratios to each run's own request.
    LAST_RATIO = 7
    MEAN_RATIO = 8
    MAX_RATIO = 9
    LONG_MAX_RATIO = 10
    SPREAD = 11
    UPPER_SPREAD = 12
    # A level too, and known even where use is not.
    LAST_REQUEST = 13
    COUNT = 14
    RUNS = 15
    # The one whole number: a float32 would round it to two minutes.
    LAST_END = 16
    FAILED_SHARE = 17
    LAST_FAILED = 18
    # Runs that used more than they asked for; and those, of the latest few, that Slurm proved short.
    OVERUSED = 19
    PROVEN_SHORT = 20
    RAISE_FAILED = 21
    # Runs with a memory cap fail much more often than those without.
    CAPS_FAILING = 22


SUMMARY_WIDTH = len(Field) + WINDOW_RUNS

_FAILED, _MEASURED, _CAPPED = 1, 64, 128
_OVERUSED, _PROVEN_SHORT, _RAISE_FAILED = (2, 4), (8, 16), (0, 32)
# Big-endian, so that entries sort by end time as bytes: end, identity, flags, then use, request and need of each.
_ENTRY = struct.Struct(">IIB6f")
# A window starts with the largest uses of its last four periods.
_FIRST_ENTRY = 68


def entry_of(run: Run) -> bytes:
    flags = _FAILED * run.failed | _CAPPED * run.memory_capped
    memory = memory_request = memory_need = time_request = time_need = nan
    needed_mib, asked_mib = run.memory_needed_mib, run.requested_memory_mib
    if asked_mib:
        memory_request = log(asked_mib * run.nodes)
    if needed_mib:
        memory = log(needed_mib * run.nodes)
        flags |= _MEASURED
    if needed_mib and asked_mib and not run.killed_by_cap:
        given_mib = run.applied_memory_mib or asked_mib
        if run.out_of_memory:
            flags |= _OVERUSED[MEMORY] | _PROVEN_SHORT[MEMORY]
            memory_need = memory + AFTER_KILL
        elif needed_mib > OVERUSE_FROM * asked_mib:
            flags |= _OVERUSED[MEMORY] | _PROVEN_SHORT[MEMORY] * (given_mib > OVERUSE_FROM * asked_mib)
            # Page cache fills any limit, and must not ratchet a raise upwards.
            filled = FILLED_FROM * given_mib <= needed_mib <= OVERUSE_FROM * given_mib
            memory_need = log(given_mib * run.nodes) if filled else memory + AFTER_OVERUSE
    time = log(max(1, run.time_needed_s))
    if asked_s := run.time_limit_s:
        time_request = log(asked_s)
        raised = (run.applied_time_limit_s or 0) > asked_s
        if run.timed_out and raised:
            flags |= _RAISE_FAILED[TIME]
        elif run.time_needed_s >= asked_s and (run.timed_out or raised):
            flags |= _OVERUSED[TIME] | _PROVEN_SHORT[TIME]
            time_need = time + (AFTER_KILL if run.timed_out else AFTER_OVERUSE)
    identity = crc32(f"{run.job_id} {run.submit_time}".encode())
    return _ENTRY.pack(
        run.end_time, identity, flags, memory, memory_request, memory_need, time, time_request, time_need
    )


def last_end_time(window: bytes) -> int:
    return int.from_bytes(window[_FIRST_ENTRY : _FIRST_ENTRY + 4])


NO_SUMMARY = summarise(b"")


class History:
    """The features of every key, in memory, for walking through runs in the order in which they ended."""

    def __init__(self) -> None:
        self._windows: dict[int, bytes] = {}
        self._waiting: dict[int, list[bytes]] = {}
        self._summaries: dict[int, bytes] = {}

    def add(self, run: Run, keys: Iterable[int]) -> None:
        entry = entry_of(run)
        for key in keys:
            self._waiting.setdefault(key, []).append(entry)

    def summaries(self, keys: Sequence[int]) -> bytes:
        """Joined, in the order of the keys."""
        for key in keys:
            if entries := self._waiting.pop(key, None):
                window = self._windows[key] = merged(self._windows.get(key, b""), b"".join(entries))
                self._summaries[key] = summarise(window)
        return b"".join([self._summaries.get(key, NO_SUMMARY) for key in keys])
