"""Job runs in Parquet, one column for each field of Run."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO, get_args

import msgspec
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from feature_store.errors import SlurmfitError
from feature_store.readers.accounting import in_range
from feature_store.readers.counts import ReadCounts
from feature_store.records import Run

BATCH_ROWS = 20_000
_TYPES = {str: pyarrow.string(), int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_()}
_SCHEMA = pyarrow.schema(
    [(field.name, _TYPES[(*get_args(field.type), field.type)[0]]) for field in msgspec.structs.fields(Run)]
)
# Fields that came after the first release have defaults.
_REQUIRED = _SCHEMA.names[: _SCHEMA.names.index("uses_signal")]


def write_parquet(runs: Iterable[Run], path: Path) -> int:
    remaining, count = iter(runs), 0
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        while batch := [msgspec.structs.astuple(run) for run in islice(remaining, BATCH_ROWS)]:
            writer.write_table(pyarrow.table(list(zip(*batch, strict=True)), schema=_SCHEMA))
            count += len(batch)
    return count


def read_own_parquet(path: Path, users: list[str] | None = None) -> Iterator[Run]:
    """A file that `write_parquet` has just written needs no checks."""
    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(BATCH_ROWS, use_threads=False):
        if users is not None:
            batch = batch.filter(pyarrow.compute.is_in(batch["user"], pyarrow.array(users)))
        yield from map(Run, *(column.to_pylist() for column in batch.columns))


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
