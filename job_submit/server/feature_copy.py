"""The server's copy of the stored summaries, in LMDB: reading never waits for the process that writes."""

import os
from collections.abc import Iterable
from pathlib import Path

import lmdb

from feature_store.errors import SlurmfitError
from feature_store.features.summaries import NO_SUMMARY

# Past this many, the keys of the oldest jobs are left out when the copy is written afresh.
MAX_KEYS = 1_200_000
# Only address space: the file grows as it fills.
_MAP_BYTES = 16 * 2**30
_LOCK_FILE_BYTES = 8192


class FeatureCopy:
    def __init__(self, path: Path) -> None:
        try:
            self._database = self._open(path)
        except lmdb.InvalidError:
            # It is only a copy.
            path.unlink()
            self._database = self._open(path)
        except (lmdb.Error, OSError) as error:
            fix = "Free some space, or run `serve` and `guard` as the account that owns it."
            raise SlurmfitError(f"cannot open the copy of the features ({error}). {fix}") from None
        # A reader that was killed would keep replaced pages from being used again.
        self._database.reader_check()

    @staticmethod
    def _open(path: Path) -> lmdb.Environment:
        # LMDB writes this file through a mapping, so on a full disk a hole in it would kill the process.
        descriptor = os.open(f"{path}-lock", os.O_RDWR | os.O_CREAT, 0o640)
        try:
            os.posix_fallocate(descriptor, 0, _LOCK_FILE_BYTES)
        finally:
            os.close(descriptor)
        return lmdb.open(str(path), map_size=_MAP_BYTES, subdir=False, mode=0o640)

    def __len__(self) -> int:
        return self._database.stat()["entries"]

    def summaries(self, keys: Iterable[int]) -> bytes:
        with self._database.begin(buffers=True) as reading:
            return b"".join([reading.get(key.to_bytes(8), NO_SUMMARY) for key in keys])

    def write(self, summaries: Iterable[tuple[int, bytes]], afresh: bool) -> None:
        """Readers see all of the change or none."""
        with self._database.begin(write=True) as writing:
            if afresh:
                writing.drop(self._database.open_db(txn=writing), delete=False)
            for key, summary in summaries:
                writing.put(key.to_bytes(8), summary)
