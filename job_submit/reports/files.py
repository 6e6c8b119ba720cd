"""Writes a report's file so that a failure leaves the old one as it was."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from feature_store.errors import SlurmfitError


def write_report(path: Path, content: bytes) -> None:
    try:
        target = Path(os.path.realpath(path))
        replaceable = target.is_file() and all(os.access(each, os.W_OK) for each in (target, target.parent))
        if path.exists() and not replaceable:
            # Such as /dev/stdout, or a page in a directory that is someone else's.
            path.write_bytes(content)
        else:
            _replace(target, content)
    except OSError as error:
        raise SlurmfitError(
            f"cannot write {path}: {error.strerror}. Check the directory, its permissions and the free space."
        ) from None


def _replace(target: Path, content: bytes) -> None:
    draft = target.with_name(f".slurmfit-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
                old = target.stat()
                with suppress(PermissionError):
                    os.fchown(file.fileno(), -1 if os.geteuid() else old.st_uid, old.st_gid)
            file.write(content)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
