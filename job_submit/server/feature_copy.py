"""The server's copy of the stored features: a file that the courier appends to and the server follows."""

import os
import struct
from collections.abc import Iterable
from mmap import MADV_DONTNEED, MAP_PRIVATE, PAGESIZE, mmap
from pathlib import Path
from threading import Thread
from typing import BinaryIO

from feature_store.features import NO_SUMMARY
from job_submit.server import _table

# About 380 MiB in memory. Past it, the keys of the oldest jobs are left out.
MAX_KEYS = 1_200_000
# The courier writes the copy afresh once it has appended this many, and appends no more than that at once.
APPENDED_BEFORE_REWRITE = MAX_KEYS // 4
_RECORD = struct.Struct(f"<q{len(NO_SUMMARY)}s")
_SLOT_BYTES = 4
# Small slices, so that neither loading nor freeing holds up a request.
_SLICE_BYTES = 64 * _RECORD.size
_RECORDS_FREED_AT_ONCE = 512


def write_copy(path: Path, summaries: Iterable[tuple[int, bytes]]) -> int:
    draft = path.with_suffix(".new")
    with draft.open("wb") as file:
        count = _write(file, summaries)
    draft.replace(path)
    return count


def append_to_copy(path: Path, summaries: Iterable[tuple[int, bytes]]) -> int:
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        return _write(file, summaries)


def _write(file: BinaryIO, summaries: Iterable[tuple[int, bytes]]) -> int:
    return sum(bool(file.write(_RECORD.pack(key, summary))) for key, summary in summaries)


class Table:
    """Summaries by key. Its memory is only taken as it fills."""

    def __init__(self, capacity: int) -> None:
        self._records = mmap(-1, capacity * _RECORD.size, MAP_PRIVATE)
        # Spare slots keep a search short.
        self._slots = mmap(-1, 2 * capacity * _SLOT_BYTES, MAP_PRIVATE)
        self.count = 0

    def put(self, records: bytes) -> None:
        self.count = _table.put(self._records, self._slots, self.count, records)

    def summaries(self, keys: tuple[int, ...]) -> bytes:
        return _table.summaries(self._records, self._slots, keys, NO_SUMMARY)

    def shrink(self) -> bool:
        """Give back a slice of a table that is no longer used. Returns whether there is more."""
        self.count = max(0, self.count - _RECORDS_FREED_AT_ONCE)
        self._records.madvise(MADV_DONTNEED, self.count * _RECORD.size // PAGESIZE * PAGESIZE)
        return self.count > 0


class FeatureCopy:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._offset = 0
        # While a rewritten file loads, requests are answered from the old table.
        self._table = self._loading = Table(1)
        self._retired: list[Table] = []

    def summaries(self, keys: tuple[int, ...]) -> bytes:
        return self._table.summaries(keys)

    def __len__(self) -> int:
        return self._table.count

    def look_for_rewrite(self) -> None:
        try:
            if self._descriptor is not None and self._path.stat().st_ino == os.fstat(self._descriptor).st_ino:
                return
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return
        if self._descriptor is not None:
            # This frees the replaced file, which takes several times the hook's deadline.
            Thread(target=os.close, args=[self._descriptor]).start()
        if self._loading is not self._table:
            self._retired.append(self._loading)
        capacity = os.fstat(descriptor).st_size // _RECORD.size + 2 * APPENDED_BEFORE_REWRITE + 1
        self._descriptor, self._offset, self._loading = descriptor, 0, Table(capacity)

    def follow(self) -> bool:
        """Do one slice of work. Returns whether there is more."""
        if self._retired:
            if not self._retired[-1].shrink():
                self._retired.pop()
            return True
        if self._descriptor is None:
            return False
        chunk = os.pread(self._descriptor, _SLICE_BYTES, self._offset)
        whole = len(chunk) - len(chunk) % _RECORD.size
        self._offset += whole
        self._loading.put(chunk[:whole])
        if whole < _SLICE_BYTES and self._loading is not self._table:
            self._retired.append(self._table)
            self._table = self._loading
        return whole == _SLICE_BYTES or bool(self._retired)
