"""What an agent saw of one run on one node. It is sent and stored in the same packed form."""

import zlib
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

MAX_POINTS = 240
MAX_UNPACKED_BYTES = 2**17

_Time = Annotated[float, Meta(ge=0, lt=2**32)]
_Amount = Annotated[float, Meta(ge=0, le=2.0**100)]


class Series(StrEnum):
    # What the kernel cannot reclaim, and the page cache that it can.
    MEMORY = "memory_mib"
    CACHE = "cache_mib"
    # How many were kept busy.
    CPUS = "cpus"
    GPUS = "gpus"
    GPU_MEMORY = "gpu_memory_mib"
    READ = "read_mib_per_s"
    WRITE = "write_mib_per_s"
    # The share of the time in which some task waited for memory.
    PRESSURE = "memory_pressure"
    POWER = "power_w"
    INSTRUCTIONS = "instructions_per_s"
    CYCLES = "cycles_per_s"


class Track(Struct, frozen=True, kw_only=True):
    # Point i is the highest sample from start_time + i * step_s until the next point. None is unknown.
    highs: Annotated[list[_Amount | None], Meta(max_length=MAX_POINTS)]
    # Over the seconds for which the series was known.
    mean: _Amount
    known_s: _Time


class NodeReport(Struct, frozen=True, kw_only=True):
    node: Annotated[str, Meta(pattern=r"\A[!-~]{1,64}\Z")]
    raw_job_id: Annotated[int, Meta(ge=1, lt=2**32)]
    # None if the agent never saw one of its processes.
    uid: Annotated[int, Meta(ge=0, lt=2**32)] | None
    start_time: _Time
    end_time: _Time
    # The agent watched from the job's first moment on the node to its last, with no gap.
    whole: bool
    peak_memory_mib: Annotated[float, Meta(ge=0, lt=2**31)] | None
    step_s: Annotated[float, Meta(ge=1, lt=2**32)]
    # By Series. One that the node lacks is absent, and a newer agent may send others.
    tracks: Annotated[dict[str, Track], Meta(max_length=32)]

    def __post_init__(self) -> None:
        if self.end_time < self.start_time:
            raise ValueError("it ends before it starts")


def pack_report(report: NodeReport) -> bytes:
    return zlib.compress(msgspec.json.encode(report))


def unpack_report(packed: bytes) -> NodeReport:
    """Raises ValueError."""
    try:
        return msgspec.json.decode(zlib.decompressobj().decompress(packed, MAX_UNPACKED_BYTES), type=NodeReport)
    except (zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
