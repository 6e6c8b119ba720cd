"""Opens a file of job history in any format that slurmfit reads."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import tee
from typing import cast

from feature_store.errors import SlurmfitError
from feature_store.readers.accounting import DEFAULT_SAMPLE_INTERVAL_S, to_runs
from feature_store.readers.chunks import read_in_chunks
from feature_store.readers.columns import EXPORT_COMMAND
from feature_store.readers.counts import ReadCounts
from feature_store.readers.layout import find_layout
from feature_store.readers.rows import numbered_lines, read_rows
from feature_store.readers.sacct_json import path_of_jobs, read_sacct_json
from feature_store.readers.sacct_text import times_in
from feature_store.readers.spellings import date_order_of
from feature_store.readers.swf import looks_like_swf, read_swf
from feature_store.records import Run

_SNIFFED_BYTES = 4096


@dataclass
class Export:
    name: str
    file: io.BufferedReader
    columns: Sequence[str] = ()
    sample_interval_s: int = DEFAULT_SAMPLE_INTERVAL_S
    counts: ReadCounts = field(default_factory=ReadCounts)
    swf_header: dict[str, int] = field(default_factory=dict)
    date_order: str | None = None

    def runs(self) -> Iterator[Run]:
        try:
            for run in self._read():
                self.counts.count(run)
                yield run
        except SlurmfitError as error:
            raise SlurmfitError(f"{self.name}: {error}") from None
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise SlurmfitError(f"{self.name}: its compression is damaged ({error}). Copy it again.") from None
        if not self.counts.rows:
            raise SlurmfitError(f"{self.name}: it holds no jobs. Export history with: {EXPORT_COMMAND}")

    def _read(self) -> Iterator[Run]:
        binary = self.file
        if binary.peek(4).startswith(b"PAR1"):
            from feature_store.readers.parquet import read_parquet

            yield from read_parquet(binary, self.counts)
            return
        if binary.peek(2).startswith(b"\x1f\x8b"):
            binary = cast(io.BufferedReader, gzip.open(binary))  # noqa: SIM115
        head = binary.peek(_SNIFFED_BYTES)[:_SNIFFED_BYTES].decode("utf-8-sig", errors="replace")
        stream = io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace")
        if looks_like_swf(head):
            yield from read_swf(stream, self.counts, self.swf_header)
            return
        if (path := path_of_jobs(head)) is not None:
            yield from to_runs(read_sacct_json(stream, path, self.counts), self.counts, self.sample_interval_s)
        else:
            layout, lines = find_layout(numbered_lines(stream), self.columns)
            lines, ahead = tee(lines)
            layout.date_order = self.date_order or date_order_of(times_in(layout, read_rows(layout, ahead)))
            # Or else every line would be kept for it.
            del ahead
            yield from read_in_chunks(layout, lines, self.counts, self.sample_interval_s)
