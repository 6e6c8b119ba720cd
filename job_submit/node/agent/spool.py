"""Keeps finished reports in a file of bounded size, until the service has them.

Each is a line of base64 that starts with its newline, so one that was cut short spoils no other.
"""

import base64
import fcntl
import os
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from feature_store.errors import SlurmfitError
from feature_store.node_report import NodeReport, pack_report

# As JSON in a MUNGE credential, this much fits the service's limit on a request.
BATCH_BYTES = 11_500
_JSON_BYTES_PER_LINE = 4
_BASE64 = re.compile(rb"[A-Za-z0-9+/=]+")


class Spool:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path, self._max_bytes, self._lock = path, max_bytes, threading.Lock()
        try:
            path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            self._only_agent = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._only_agent, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        except BlockingIOError:
            raise SlurmfitError(
                f"another agent is using {path}. Stop it, or set `agent.spool` to a path on this node's own disk."
            ) from None
        except OSError as error:
            raise SlurmfitError(f"cannot write {path}: {error.strerror}. Run as root, or set `agent.spool`.") from None

    def append(self, report: NodeReport) -> None:
        line = b"\n" + base64.b64encode(pack_report(report))
        with self._lock, self.path.open("ab") as file:
            if file.tell() + len(line) > self._max_bytes:
                raise SlurmfitError(
                    f"{self.path} is full, so new reports are dropped. Start `slurmfit advise`, "
                    "or raise `agent.spool_size`."
                )
            file.write(line)

    def batches(self) -> Iterator[tuple[list[str], int]]:
        """What the file has now, oldest first. Each batch comes with the offset of its end, for `drop_through`."""
        with self._lock:
            size = self.path.stat().st_size if self.path.exists() else 0
        if not size:
            return
        with self.path.open("rb") as file:
            batch: list[str] = []
            batch_bytes = 0
            while (start := file.tell()) < size:
                line = file.readline(min(BATCH_BYTES, size - start)).strip()
                if batch and batch_bytes + len(line) > BATCH_BYTES:
                    yield batch, start
                    batch, batch_bytes = [], 0
                if _BASE64.fullmatch(line):
                    batch.append(line.decode())
                    batch_bytes += len(line) + _JSON_BYTES_PER_LINE
            yield batch, size

    def drop_through(self, offset: int) -> None:
        with self._lock, self.path.open("r+b") as file:
            # The usual case, and one that works on a full disk.
            if offset >= file.seek(0, os.SEEK_END):
                file.truncate(0)
                return
            file.seek(offset)
            draft = Path(f"{self.path}.new")
            with draft.open("wb") as rest:
                draft.chmod(0o600)
                shutil.copyfileobj(file, rest)
                rest.flush()
                os.fsync(rest.fileno())
            draft.replace(self.path)
