"""Writes a report's file so that a failure leaves the old one as it was."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from feature_store.errors import SlurmfitError


def write_report(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def check_writable(path: Path) -> None:
    """For before long work."""
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise _cannot_write(path, os.strerror(errno.EACCES if path.parent.exists() else errno.ENOENT))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    try:
        target = Path(os.path.realpath(path))
        replaceable = target.is_file() and all(os.access(each, os.W_OK) for each in (target, target.parent))
        # Such as /dev/stdout, or a page in a directory that is someone else's.
        in_place = path.exists() and not replaceable
        with path.open("wb") if in_place else _draft_of(target) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise _cannot_write(path, error.strerror) from None


def _cannot_write(path: Path, cause: str | None) -> SlurmfitError:
    return SlurmfitError(f"cannot write {path}: {cause}. Check the directory, its permissions and the free space.")


@contextmanager
def _draft_of(target: Path) -> Iterator[BinaryIO]:
    draft = target.with_name(f".slurmfit-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
                old = target.stat()
                with suppress(PermissionError):
                    os.fchown(file.fileno(), -1 if os.geteuid() else old.st_uid, old.st_gid)
            yield file
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
