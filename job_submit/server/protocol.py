"""The hook's request and the server's reply. docs/interfaces.md is the specification."""

from string import ascii_letters, digits
from typing import Annotated

import msgspec

from feature_store.marker import Marker
from feature_store.request import Waiting
from feature_store.units import MINUTE, format_mib, format_seconds

PROTOCOL = 2
MAX_REQUEST_BYTES = 32 * 1024
UNSET = -1
_ID_CHARACTERS = digits + "-._" + ascii_letters
_Id = Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
_Count = Annotated[int, msgspec.Meta(ge=UNSET, lt=2**32)]


class HookRequest(msgspec.Struct, frozen=True, gc=False):
    """Unknown fields are ignored."""

    protocol: int
    id: _Id
    user: str
    account: str = ""
    default_account: str = ""
    partition: str = ""
    qos: str = ""
    default_qos: str = ""
    name: str = ""
    comment: str = ""
    # What it runs: a --wrap's command, or else the script's path and a digest of its words. Text is never kept.
    wrap: str = ""
    script_path: str = ""
    script: _Count = 0
    array: str = ""
    traits: str = ""
    nodes: _Count = UNSET
    cpus: _Count = UNSET
    tasks: int = UNSET
    mib_per_node: _Count = UNSET
    mib_per_cpu: _Count = UNSET
    # 0 is unlimited.
    minutes: _Count = UNSET
    min_minutes: _Count = UNSET
    requeue: int = UNSET
    # When the coming reservations start, as slurmctld has them at this moment.
    reservations: tuple[int, ...] = ()
    # The rest come only from the guardian, for tasks that are already waiting: their job, their marker, how many
    # they are, and what the queue shows of their family. The reply is a LateSize.
    job_id: str = ""
    marker: str = ""
    waiting_tasks: _Count = 0
    waiting: Waiting | None = None


class LateSize(msgspec.Struct, frozen=True):
    tasks: int = 0
    # Of the new decision, with the size in its `m` part.
    marker: str = ""


_decode = msgspec.json.Decoder(HookRequest).decode


def parse_request(line: bytes) -> HookRequest:
    """Raises ValueError."""
    try:
        request = _decode(line)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if request.protocol != PROTOCOL:
        raise ValueError("the module is of another release; run `slurmfit hook install`")
    if request.id.strip(_ID_CHARACTERS):
        raise ValueError("its id has more than letters, digits, `_`, `.` and `-`")
    return request


def text_of(value: str, longest: int = 255) -> str:
    """The module sends each byte as one character, since a job's name need not be UTF-8."""
    if not value:
        return value
    if not value.isascii():
        value = value.encode("latin-1", errors="replace").decode(errors="replace")
    return value[:longest].replace("\0", "?")


def as_sent(text: str) -> str:
    """The reverse of `text_of`."""
    return text.encode()[:255].decode("latin-1")


def time_facts(default_time_s: int | None, time_min_is_soft: bool) -> str:
    """What the module needs so as never to leave a time_min without a limit."""
    return (f"d{default_time_s // MINUTE}" if default_time_s else "") + "s" * time_min_is_soft


def encode_reply(
    request_id: str, facts: str, marker: Marker | None = None, marker_text: str = "", notice: str = ""
) -> bytes:
    memory = f"{marker.memory_mib.applied}{'c' if marker.per_cpu else 'n'}" if marker and marker.memory_mib else ""
    minutes = marker.minutes.applied if marker and marker.minutes else ""
    return f"{request_id} m{memory} t{minutes}{facts} {marker_text} {notice}\n".encode()


def notice_of(marker: Marker) -> str:
    parts = []
    if change := marker.memory_mib:
        memory = "memory per CPU" if marker.per_cpu else "memory"
        asked, given = format_mib(change.requested or None) or "all", format_mib(change.applied)
        parts.append(f"{memory} booked as {given}, may use {asked}" if marker.lent else f"{memory} {asked} -> {given}")
    if change := marker.minutes or marker.planned_minutes:
        asked, given = format_seconds(change.requested * 60), format_seconds(change.applied * 60)
        parts.append(f"time {asked} -> {given}" if marker.minutes else f"time planned as {given}, may run {asked}")
    if marker.frequency:
        parts.append(f"CPU frequency {marker.frequency.mhz} MHz to save energy")
    return f"slurmfit: {', '.join(parts)}, going by past jobs. To opt out, add the script line # slurmfit: off"
