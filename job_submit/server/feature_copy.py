"""The server's copy of the stored features: a file that the courier appends to and the server follows."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from feature_store.features import NO_SUMMARY

# About 550 MiB in memory. Past it, the keys of the oldest jobs are left out.
MAX_KEYS = 1_200_000
_RECORD = struct.Struct(f"<q{len(NO_SUMMARY)}s")
# Small slices and many small tables, so that neither loading nor resizing holds up a request.
_SLICE_BYTES = 64 * _RECORD.size
_SHARDS = 1024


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


def _empty_shards() -> list[dict[int, bytes]]:
    return [{} for _ in range(_SHARDS)]


class FeatureCopy:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._offset = 0
        # While a rewritten file loads, requests are answered from the old tables.
        self._shards = self._loading = _empty_shards()
        self._retired: list[dict[int, bytes]] = []

    def get(self, key: int, default: bytes, /) -> bytes:
        return self._shards[key % _SHARDS].get(key, default)

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def look_for_rewrite(self) -> None:
        try:
            if self._descriptor is not None and self._path.stat().st_ino == os.fstat(self._descriptor).st_ino:
                return
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._loading is not self._shards:
            self._retired += self._loading
        self._descriptor, self._offset, self._loading = descriptor, 0, _empty_shards()

    def follow(self) -> bool:
        """Do one slice of work. Returns whether there is more."""
        if self._retired:
            self._retired.pop()
            return True
        if self._descriptor is None:
            return False
        chunk = os.pread(self._descriptor, _SLICE_BYTES, self._offset)
        whole = len(chunk) - len(chunk) % _RECORD.size
        self._offset += whole
        loading = self._loading
        for key, summary in _RECORD.iter_unpack(chunk[:whole]):
            loading[key % _SHARDS][key] = summary
        if whole < _SLICE_BYTES and loading is not self._shards:
            self._retired, self._shards = self._shards, loading
        return whole == _SLICE_BYTES or bool(self._retired)
