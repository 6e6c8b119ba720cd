"""The files through which the processes on one controller work together, with or without the store."""

import fcntl
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from feature_store.errors import SlurmfitError
from feature_store.journal.set_aside import FILE_NAME

T = TypeVar("T")


@dataclass(frozen=True)
class StateDir:
    root: Path

    def create(self) -> None:
        try:
            # The files name users and their jobs, and the epilog trusts what it finds here.
            self.root.mkdir(mode=0o750, parents=True, exist_ok=True)
        except OSError as error:
            raise SlurmfitError(
                f"cannot create {self.root}: {error.strerror}. Create it, or set `state_dir`."
            ) from None

    @property
    def sqlite(self) -> Path:
        return self.root / "slurmfit.db"

    @property
    def journal(self) -> Path:
        return self.root / "journal"

    @property
    def set_aside(self) -> Path:
        return self.root / FILE_NAME

    @property
    def harm(self) -> Path:
        return self.root / "harm"

    @property
    def near_limit(self) -> Path:
        return self.root / "near-limit"

    @property
    def features(self) -> Path:
        return self.root / "features.lmdb"

    @property
    def model(self) -> Path:
        return self.root / "model.json"

    @property
    def limits(self) -> Path:
        return self.root / "limits.json"

    @property
    def store_summary(self) -> Path:
        return self.root / "store-summary.json"

    @property
    def outcomes(self) -> Path:
        return self.root / "outcomes.json"

    @property
    def ended(self) -> Path:
        return self.root / "ended.json"

    @property
    def last_round(self) -> Path:
        return self.root / "last-round.json"

    @property
    def queue(self) -> Path:
        return self.root / "queue.json"

    @property
    def load(self) -> Path:
        return self.root / "load.json"

    @property
    def pause(self) -> Path:
        return self.root / "pause.json"

    @property
    def server_status(self) -> Path:
        return self.root / "server.json"

    @property
    def heartbeat(self) -> Path:
        return self.root / "guardian.json"

    def try_lock(self, daemon: str) -> bool:
        """Become the one such daemon in this directory, until the process ends."""
        descriptor = os.open(self.root / f"{daemon}.lock", os.O_RDONLY | os.O_CREAT, 0o644)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return False
        return True

    def is_locked(self, daemon: str) -> bool:
        with suppress(FileNotFoundError), (self.root / f"{daemon}.lock").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


def publish(path: Path, value: object) -> None:
    replace_file(path, msgspec.json.encode(value))


def replace_file(path: Path, content: bytes) -> None:
    """At a stroke, so that readers see the old content or the new."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.new")
    try:
        draft.write_bytes(content)
        draft.chmod(0o644)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_published(path: Path, kind: type[T]) -> T | None:
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(path.read_bytes(), type=kind)
    return None


class Watched(Generic[T]):
    """The last good value of a published file. Looking for a new one costs one stat."""

    def __init__(self, path: Path, kind: type[T]) -> None:
        self._path, self._name, self._kind = path, str(path), kind
        self._stamp: tuple[int, int] | None = None
        self.value: T | None = None

    def refresh(self) -> bool:
        """Whether the file changed."""
        try:
            status = os.stat(self._name)  # noqa: PTH116 (a Path is several times slower)
        except OSError:
            return False
        if (stamp := (status.st_ino, status.st_mtime_ns)) == self._stamp:
            return False
        self._stamp = stamp
        self.value = read_published(self._path, self._kind) or self.value
        return True
