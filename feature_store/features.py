"""What is known of the runs under one key: a window of the latest, and the summary of it that models read.

Sizes are natural logarithms: of seconds, and of MiB for the whole job, because the hook often cannot know how
many nodes a job will get. Merging is commutative and idempotent, so the order of ingest does not matter.
"""

import struct
from collections.abc import Iterable
from enum import IntEnum
from itertools import islice
from math import inf, log, nan
from zlib import crc32

from feature_store.records import Run
from feature_store.units import DAY

WINDOW_RUNS = 16
MEMORY, TIME = 0, 1
# The largest use is also kept for four periods, since a spell of quick failures can flush a window.
PERIOD_S, PERIODS = 15 * DAY, 4
LATEST_RUNS = 4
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
_FLAGS_AT = 8
_OVERUSED, _PROVEN_SHORT, _RAISE_FAILED = (2, 4), (8, 16), (0, 32)
# Big-endian, so that entries sort by end time as bytes: end, identity, flags, then use, request and need of each.
_ENTRY = struct.Struct(">IIB6f")
_PEAKS = struct.Struct(f">I{4 * PERIODS}f")
_SUMMARY = struct.Struct(f"<{2 * SUMMARY_WIDTH}f")
_NO_PEAKS = (-inf,) * 4 * PERIODS
_NO_USE = (nan,) * (Field.UPPER_SPREAD + 1)
_PADDING = [inf] * WINDOW_RUNS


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


def merged(window: bytes, entries: Iterable[bytes]) -> bytes:
    """The window, which may be empty, with these entries in it."""
    new = sorted(set(entries), reverse=True)
    newest = int.from_bytes(new[0][:4]) // PERIOD_S
    peaks, ordered = list(_NO_PEAKS), new
    if window:
        stored_period, *stored = _PEAKS.unpack_from(window)
        newest = max(newest, stored_period)
        shift = 4 * min(PERIODS, newest - stored_period)
        peaks[shift:] = stored[: len(stored) - shift]
        kept = (window[start : start + _ENTRY.size] for start in range(_PEAKS.size, len(window), _ENTRY.size))
        ordered = sorted({*new, *kept}, reverse=True)
    for end_time, _, _, memory, memory_request, _, time, time_request, _ in map(_ENTRY.unpack, new):
        place = 4 * (newest - end_time // PERIOD_S)
        if place >= len(peaks):
            break
        for use in (memory, memory - memory_request, time, time - time_request):
            if use > peaks[place]:
                peaks[place] = use
            place += 1
    # Older runs stay for as long as the latest have too few measured peaks.
    latest, older = ordered[:WINDOW_RUNS], ordered[WINDOW_RUNS:]
    if older and (missing := sum(not entry[_FLAGS_AT] & _MEASURED for entry in latest)):
        latest += islice((entry for entry in older if entry[_FLAGS_AT] & _MEASURED), missing)
    return _PEAKS.pack(newest, *peaks) + b"".join(latest)


def last_end_time(window: bytes) -> int:
    return int.from_bytes(window[_PEAKS.size : _PEAKS.size + 4])


def summarise(window: bytes) -> bytes:
    peaks = _PEAKS.unpack_from(window)[1:]
    ends, _, flags, *columns = zip(*_ENTRY.iter_unpack(window[_PEAKS.size :]), strict=True)
    flags = flags[:WINDOW_RUNS]
    any_flags = any(flag & ~(_MEASURED | _CAPPED) for flag in flags)
    failed = sum(flag & _FAILED for flag in flags) if any_flags else 0
    fields: list[float] = []
    for resource in (MEMORY, TIME):
        uses, requests, needs = columns[3 * resource : 3 * resource + 3]
        if resource == TIME:
            uses, requests = uses[:WINDOW_RUNS], requests[:WINDOW_RUNS]
        known = [use for use in uses if use == use]
        overused = proven = raise_failed = 0
        need = nan
        if any_flags:
            overused = sum(bool(flag & _OVERUSED[resource]) for flag in flags)
            proven = sum(bool(flag & _PROVEN_SHORT[resource]) for flag in flags[:LATEST_RUNS])
            raise_failed = any(flag & _RAISE_FAILED[resource] for flag in flags)
            need = max((need for need in needs[:LATEST_RUNS] if need == need), default=nan)
        fields += _use_fields(known, uses, requests, need, peaks[2 * resource :]) if known else _NO_USE
        fields.append(requests[0])
        fields += (
            len(known),
            len(flags),
            ends[0],
            failed / len(flags),
            flags[0] & _FAILED,
            overused,
            proven,
            raise_failed,
        )
        fields.append(failed >= FAILURES_TO_BLAME_CAPS and _caps_are_failing(flags))
        fields += known + _PADDING[len(known) :]
    return _SUMMARY.pack(*fields)


def _caps_are_failing(flags: tuple[int, ...]) -> bool:
    capped = [flag & _FAILED for flag in flags if flag & _CAPPED]
    others = [flag & _FAILED for flag in flags if not flag & _CAPPED] or [0]
    return sum(capped) >= FAILURES_TO_BLAME_CAPS and sum(capped) / len(capped) > sum(others) / len(others) + 0.5


def _use_fields(
    known: list[float], uses: tuple[float, ...], requests: tuple[float, ...], need: float, peaks: tuple[float, ...]
) -> tuple[float, ...]:
    ordered, top = sorted(known), len(known) - 1
    ratios = [ratio for use, request in zip(uses, requests, strict=True) if (ratio := use - request) == ratio] or [nan]
    largest, median, largest_ratio = ordered[top], ordered[top // 2], max(ratios)
    return (
        known[0],
        known[min(1, top)],
        median,
        ordered[round(0.8 * top)],
        largest,
        max(largest, *peaks[::4]),
        need,
        ratios[0],
        sum(ratios) / len(ratios),
        largest_ratio,
        max(largest_ratio, *peaks[1::4]),
        largest - ordered[0],
        largest - median,
    )


NO_SUMMARY = _SUMMARY.pack(*[*_NO_USE, nan, 0, 0, nan, nan, 0, 0, 0, 0, 0, *_PADDING] * 2)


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

    def get(self, key: int, default: bytes, /) -> bytes:
        if entries := self._waiting.pop(key, None):
            window = self._windows[key] = merged(self._windows.get(key, b""), entries)
            self._summaries[key] = summarise(window)
        return self._summaries.get(key, default)
