"""What one run adds to the windows of its groups.

Sizes are natural logarithms: of seconds, and of MiB for the whole job, because the hook often cannot know how many
nodes a job will get. NaN is unknown.
"""

import struct
from math import log, nan
from zlib import crc32

from feature_store.records import Run
from feature_store.resource import MEMORY, TIME

# What a killed run is taken to need, and the margin over a measured need.
AFTER_KILL, AFTER_OVERUSE = log(1.5), log(1.05)
# Page cache and rounding bring a peak to the request without the job's needing more.
OVERUSE_FROM = 1.02
FILLED_FROM = 0.95

# Flags. The pairs have one for each resource. Stored entries may also have 128, which is not used.
FAILED, MEASURED = 1, 64
OVERUSED, PROVEN_SHORT, RAISE_FAILED = (2, 4), (8, 16), (0, 32)
# The end time, an identity and the flags, then the use, request and need of each resource.
# Big-endian, so that entries sort by end time as bytes.
ENTRY = struct.Struct(">IIB6f")
ENTRY_FIELDS = [("end_time", ">u4"), ("identity", ">u4"), ("flags", "u1"), ("sizes", ">f4", (2, 3))]
# The bytes before it identify the run.
FLAGS_AT = 8
# Among the unpacked fields, the use of each resource.
USE_AT = (3, 6)


def entry_of(run: Run) -> bytes:
    memory_flags, *memory = _memory(run)
    time_flags, *time = _time(run)
    flags = FAILED * run.failed | memory_flags | time_flags
    return ENTRY.pack(run.end_time, crc32(f"{run.job_id} {run.submit_time}".encode()), flags, *memory, *time)


def _memory(run: Run) -> tuple[int, float, float, float]:
    """Flags, use, request, and what a raise would have to give."""
    needed_mib, asked_mib = run.memory_needed_mib, run.requested_memory_mib
    request = log(asked_mib * run.nodes) if asked_mib else nan
    if not needed_mib:
        return 0, nan, request, nan
    flags, use, need = MEASURED, log(needed_mib * run.nodes), nan
    if asked_mib and not run.killed_by_cap:
        given_mib = run.applied_memory_mib or asked_mib
        if run.out_of_memory:
            flags |= OVERUSED[MEMORY] | PROVEN_SHORT[MEMORY]
            need = use + AFTER_KILL
        elif needed_mib > OVERUSE_FROM * asked_mib:
            flags |= OVERUSED[MEMORY] | PROVEN_SHORT[MEMORY] * (given_mib > OVERUSE_FROM * asked_mib)
            # Page cache fills any limit, and must not ratchet a raise upwards.
            filled = FILLED_FROM * given_mib <= needed_mib <= OVERUSE_FROM * given_mib
            need = log(given_mib * run.nodes) if filled else use + AFTER_OVERUSE
    return flags, use, request, need


def _time(run: Run) -> tuple[int, float, float, float]:
    use, asked_s = log(max(1, run.time_needed_s)), run.time_limit_s
    if not asked_s:
        return 0, use, nan, nan
    flags, need, raised = 0, nan, (run.applied_time_limit_s or 0) > asked_s
    if run.timed_out and raised:
        flags = RAISE_FAILED[TIME]
    elif run.time_needed_s >= asked_s and (run.timed_out or raised):
        flags, need = OVERUSED[TIME] | PROVEN_SHORT[TIME], use + (AFTER_KILL if run.timed_out else AFTER_OVERUSE)
    return flags, use, log(asked_s), need
