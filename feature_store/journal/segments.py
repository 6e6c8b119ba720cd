"""Files of JSON lines that hold log records until the store has them.

A writer keeps its segment locked. A record is safe from a killed process once `append` returns; there is no
disk sync, because a record lost with the whole host is rebuilt from its job's marker.
"""

import base64
import fcntl
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import astuple, replace

from feature_store.journal.records import Event, LogRecord
from feature_store.journal.set_aside import FILE_NAME, set_aside

RECORDS_AT_ONCE = 5000
_LONGEST_NAME = 255
_encode_into = msgspec.json.Encoder().encode_into
_decode, _decode_event = msgspec.json.Decoder(LogRecord).decode, msgspec.json.Decoder(Event).decode
# Gives the cause for each record that the store refused, by its position.
Deliver = Callable[[Sequence[LogRecord]], dict[int, str]]


class Journal:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._descriptor: int | None = None
        self._has_records = False
        # The first newline ends whatever a full disk left of the record before.
        self._line = bytearray(b"\n")

    def append(self, record: LogRecord) -> None:
        """Raises OSError if the record was not written."""
        line = self._line
        _encode_into(record, line, 1)
        line += b"\n"
        descriptor = self._descriptor
        if descriptor is None or not os.fstat(descriptor).st_nlink:
            self.switch_to(descriptor := self.open_segment())
        self._has_records = True
        if os.write(descriptor, line) != len(line):
            raise OSError(28, "No space left on device")

    def append_with_no_space(self, record: LogRecord) -> None:
        """If the disk is full, an event becomes the name of an empty file. Raises OSError if that fails too."""
        try:
            self.append(record)
        except OSError:
            if not isinstance(record, Event):
                raise
            (self._directory / _name_for(record)).touch()

    @property
    def needs_segment(self) -> bool:
        return self._has_records or self._descriptor is None

    def switch_to(self, segment: int) -> None:
        """Hand the records so far to `drain`, and go on in a segment from `open_segment`."""
        self.close()
        self._descriptor = segment

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._has_records = None, False

    def open_segment(self) -> int:
        """Changes nothing in the journal, so another thread may call it."""
        self._directory.mkdir(mode=0o770, parents=True, exist_ok=True)
        path = self._directory / f"{time.time_ns():020}-{os.getpid()}.new"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_EXCL, 0o640)
        try:
            # The daemons must read what the epilog writes as SlurmUser. The directory keeps others out.
            os.fchmod(descriptor, 0o644)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            path.rename(path.with_suffix(".jsonl"))
        except OSError:
            os.close(descriptor)
            raise
        return descriptor


def _name_for(event: Event) -> str:
    name = base64.urlsafe_b64encode(msgspec.msgpack.encode(astuple(event))).decode() + ".event"
    is_too_long = len(name) > _LONGEST_NAME and event.detail
    return _name_for(replace(event, detail=event.detail[:-1])) if is_too_long else name


def _line_in_name(path: Path) -> bytes:
    with suppress(ValueError, TypeError, msgspec.DecodeError):
        return msgspec.json.encode(Event(*msgspec.msgpack.decode(base64.urlsafe_b64decode(path.stem))))
    return os.fsencode(path.name)


def segments(directory: Path) -> list[Path]:
    return sorted([*directory.glob("*.jsonl"), *directory.glob("*.event")])


def events_since(directory: Path, since: float) -> Iterator[Event]:
    """Those still in segments that were opened since then. A segment's name begins with that time."""
    first = f"{int(max(0, since) * 1e9):020}"
    for path in segments(directory):
        with suppress(FileNotFoundError):
            if path.suffix == ".event" or path.name >= first:
                content = _line_in_name(path) if path.suffix == ".event" else path.read_bytes()
                for line in content.splitlines():
                    with suppress(msgspec.DecodeError, UnicodeDecodeError):
                        yield from [_decode_event(line)] if line.startswith(b'{"type":"event"') else ()


def backlog_bytes(directory: Path) -> int:
    total = 0
    for path in segments(directory):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def drain(directory: Path, deliver: Deliver, peek: bool = False) -> None:
    """Deliver each finished segment, then delete it. With `peek`, also deliver those still being written.

    What cannot be read or stored is set aside beside the directory.
    """
    unsaved = None
    for path in segments(directory):
        with suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                finished = True
            except BlockingIOError:
                finished = False
            refused: dict[bytes, str] = {}
            source = iter([_line_in_name(path)]) if path.suffix == ".event" else file
            while (finished or peek) and (lines := list(islice(source, 2 * RECORDS_AT_ONCE))):
                refused |= _deliver_lines(lines, deliver)
            if finished:
                try:
                    set_aside(directory.with_name(FILE_NAME), refused)
                except OSError as error:
                    # The segment stays. If the disk is full, delivering the others makes room.
                    unsaved = error
                else:
                    path.unlink()
    if unsaved:
        raise unsaved


def _deliver_lines(lines: list[bytes], deliver: Deliver) -> dict[bytes, str]:
    """Gives the lines that were not stored, each with the cause."""
    records, sources, refused = [], [], {}
    for line in (each.removesuffix(b"\n") for each in lines if each.strip()):
        try:
            records.append(_decode(line))
            sources.append(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            refused[line] = str(error)
    return refused | {sources[index]: cause for index, cause in deliver(records).items()}
