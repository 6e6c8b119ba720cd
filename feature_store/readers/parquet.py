"""Job runs in Parquet, one column for each field of Run."""

from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, get_args

import msgspec
import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from numpy.typing import NDArray

from feature_store.errors import SlurmfitError
from feature_store.readers.accounting import in_range
from feature_store.readers.counts import ReadCounts
from feature_store.records import Run

BATCH_ROWS = 20_000
# Bounds the memory that reordering takes. Where rows are scattered, each such part reads all of them.
_REORDERED_ROWS = 8 * BATCH_ROWS
_TYPES = {str: pyarrow.string(), int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_()}


def schema_of(fields: Iterable[msgspec.structs.FieldInfo]) -> pyarrow.Schema:
    return pyarrow.schema([(field.name, _TYPES[(*get_args(field.type), field.type)[0]]) for field in fields])


_SCHEMA = schema_of(msgspec.structs.fields(Run))
# Fields that came after the first release have defaults.
_REQUIRED = _SCHEMA.names[: _SCHEMA.names.index("uses_signal")]


def tables_of(rows: Iterable[Sequence[object]], schema: pyarrow.Schema) -> Iterator[pyarrow.Table]:
    remaining = iter(rows)
    while batch := list(islice(remaining, BATCH_ROWS)):
        yield pyarrow.table(list(zip(*batch, strict=True)), schema=schema)


def columns_of(table: pyarrow.RecordBatch) -> list[list[Any]]:
    return [column.to_pylist() for column in table.columns]


def write_parquet(runs: Iterable[Run], path: Path) -> int:
    with path.open("wb") as file:
        return _write(tables_of(map(msgspec.structs.astuple, runs), _SCHEMA), _SCHEMA, file)


def _write(tables: Iterable[pyarrow.Table], schema: pyarrow.Schema, file: BinaryIO) -> int:
    count = 0
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table, BATCH_ROWS)
            count += len(table)
    return count


class PackedTable:
    """Parquet in memory, so that millions of rows fit and can be sent to another process."""

    def __init__(self, tables: Iterable[pyarrow.Table], schema: pyarrow.Schema = _SCHEMA) -> None:
        file = BytesIO()
        self._count = _write(tables, schema, file)
        self._content = file.getvalue()

    def __len__(self) -> int:
        return self._count

    def columns(self, *names: str) -> pyarrow.Table:
        """With no names, all of them."""
        return self._file.read(list(names) or None, use_threads=False)

    def batches(self) -> Iterator[pyarrow.RecordBatch]:
        yield from self._file.iter_batches(BATCH_ROWS, use_threads=False)

    def with_column(self, name: str, values: NDArray[Any]) -> "PackedTable":
        schema, parts = self._file.schema_arrow, np.split(values, range(BATCH_ROWS, len(values), BATCH_ROWS))
        batches = zip(map(pyarrow.table, self.batches()), parts, strict=False)
        return PackedTable(
            (batch.set_column(schema.names.index(name), name, [part]) for batch, part in batches), schema
        )

    @property
    def _file(self) -> pyarrow.parquet.ParquetFile:
        return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(self._content))


class PackedRuns(PackedTable, Sequence[Run]):
    """Indexing is slow."""

    @classmethod
    def of(cls, runs: Iterable[Run]) -> "PackedRuns":
        return runs if isinstance(runs, cls) else cls(tables_of(map(msgspec.structs.astuple, runs), _SCHEMA))

    def __iter__(self) -> Iterator[Run]:
        return self.where(pyarrow.compute.scalar(True))

    def __getitem__(self, at: int | slice) -> Any:
        rows = range(len(self))[at]
        return list(self.taken(np.array(rows))) if isinstance(rows, range) else self[rows : rows + 1][0]

    def where(self, condition: pyarrow.compute.Expression) -> Iterator[Run]:
        for batch in self.batches():
            yield from map(Run, *columns_of(batch.filter(condition)))

    def taken(self, rows: NDArray[np.intp]) -> "PackedRuns":
        def table(some: NDArray[np.intp]) -> pyarrow.Table:
            file, ordered = self._file, np.sort(some)
            groups, within = np.divmod(ordered, BATCH_ROWS)
            parts = [
                file.read_row_group(group, use_threads=False).take(within[groups == group])
                for group in np.unique(groups).tolist()
            ]
            return pyarrow.concat_tables(parts).take(ordered.searchsorted(some))

        return PackedRuns(table(rows[at : at + _REORDERED_ROWS]) for at in range(0, len(rows), _REORDERED_ROWS))


def read_parquet(file: BinaryIO, counts: ReadCounts) -> Iterator[Run]:
    try:
        table = pyarrow.parquet.ParquetFile(file)
        if missing := [name for name in _REQUIRED if name not in table.schema_arrow.names]:
            raise SlurmfitError(f"it has no {missing[0]} column. Write it with: slurmfit jobs --parquet FILE")
        for batch in table.iter_batches(BATCH_ROWS):
            for row in batch.to_pylist():
                counts.rows += 1
                if run := _run(row):
                    yield run
                else:
                    counts.skip("a value of the wrong type or out of range", f"row {counts.rows}")
    except pyarrow.ArrowException as error:
        raise SlurmfitError(f"it is not a whole Parquet file ({error}). Copy or write it again.") from None


def _run(row: dict[str, object]) -> Run | None:
    try:
        run = msgspec.convert(row, Run)
    except msgspec.ValidationError:
        return None
    return run if in_range(run) else None
