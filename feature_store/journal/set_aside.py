"""The file of records that the store refused. A line is the time, the cause and the whole record, parted by tabs."""

import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

FILE_NAME = "set-aside.tsv"
_LONGEST_CAUSE = 100
_log = logging.getLogger(__name__)


def set_aside(path: Path, causes: dict[bytes, str]) -> None:
    """Keep each record once, however often it comes. Raises OSError."""
    if not causes:
        return
    path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
    new = {record: ascii(cause)[1:-1][:_LONGEST_CAUSE] for record, cause in causes.items()}
    with _locked(path, os.O_CREAT) as file:
        line = b"\n"
        for line in file:
            if line.endswith(b"\n"):
                new.pop(line[:-1].split(b"\t", 2)[-1], None)
        if not line.endswith(b"\n"):
            # A full disk cut the last line short.
            file.write(b"\n")
        file.writelines(b"%d\t%s\t%s\n" % (time.time(), cause.encode(), record) for record, cause in new.items())
        file.flush()
        os.fsync(file)
    if new:
        _log.warning("set aside %d of the records, in %s. The first: %s", len(new), path, next(iter(new.values())))


def count_set_aside(path: Path) -> int:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return sum(1 for _ in file)
    return 0


def drop_of_user(path: Path, user: str) -> None:
    # Quotes inside JSON's strings are escaped, so no job's name can pass for this.
    field = b'"user":' + msgspec.json.encode(user)
    _drop(path, lambda line: field in line)


def drop_older(path: Path, cutoff: int) -> None:
    _drop(path, lambda line: line[:10].isdigit() and int(line[:10]) < cutoff)


def _drop(path: Path, unwanted: Callable[[bytes], bool]) -> None:
    with suppress(FileNotFoundError), _locked(path) as file, path.open("rb") as reader:
        file.writelines(line for line in reader if not unwanted(line))
        file.truncate()


@contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[BinaryIO]:
    with os.fdopen(os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o640), "r+b") as file:
        if not os.geteuid():
            # The daemons must be able to add to a file that root's command began.
            directory = path.parent.stat()
            os.fchown(file.fileno(), directory.st_uid, directory.st_gid)
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file
