"""Reads a file of runs at several CPU frequencies into the frame that the model takes."""

import csv
import re
from collections.abc import Iterator
from math import inf, nan
from pathlib import Path

import pandas as pd

from feature_store.errors import SlurmfitError

COLUMNS = ("family", "frequency_mhz", "seconds", "joules")
# No CPU is outside these. A figure in GHz or in Slurm's kHz is.
LOWEST_MHZ, HIGHEST_MHZ = 10, 20_000
_DELIMITERS = ",;\t|"
_NO_VALUE = ("", "na", "n/a", "nan", "null", "none", "-")
_NUMBER = re.compile(r"[\d.,eE+-]*\d")
# A family such as gcc-4 is a program and its number of copies.
_COPIES = re.compile(r"-\d+$")


def read_measurements(path: Path) -> pd.DataFrame:
    try:
        return pd.DataFrame(_runs(path.read_text(encoding="utf-8-sig").splitlines(keepends=True)))
    except UnicodeDecodeError:
        raise SlurmfitError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (ValueError, csv.Error) as error:
        raise SlurmfitError(f"{path}: {error}") from None


def _runs(lines: list[str]) -> list[dict[str, object]]:
    rows = _rows(lines)
    names = [_column_name(cell) for cell in next(rows)[1]]
    if missing := [name for name in COLUMNS if name not in names]:
        raise ValueError(
            f"it has no column {missing[0]}. The header must name {', '.join(COLUMNS)}, then any counters."
        )
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"it has two columns named {repeated[0]}. Remove one.")
    table = {}
    for number, cells in rows:
        if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
            problem = f"line {number} has {len(cells)} cells, and the header has {len(names)}"
            raise ValueError(f"{problem}. Give each row one cell for each column.")
        # A file that was joined from several repeats its header.
        if list(map(_column_name, cells)) != names:
            table[number] = dict(zip(names, cells, strict=False))
    if not table:
        raise ValueError("it has no runs. Add a row for each run below the header.")
    # A column without a single number, such as one of remarks, is no counter.
    with_numbers = {name for row in table.values() for name, cell in row.items() if name and _NUMBER.fullmatch(cell)}
    kept = [name for name in names if name in with_numbers or name in (*COLUMNS, "program")]
    return [_run({name: row.get(name, "") for name in kept}, number) for number, row in table.items()]


def _rows(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """With their line numbers, from the header on."""
    # A header that lacks a column is still the line that names most of them.
    named = [len(set(re.findall("family|mhz|seconds|joules", line.lower()))) for line in lines]
    start = named.index(max(named)) if named else 0
    if max(named, default=0) < 2:
        raise ValueError(f"it has no header. Start it with the line {','.join(COLUMNS)}, followed by any counters.")
    reader = csv.reader(lines[start:], delimiter=max(_DELIMITERS, key=lines[start].count), skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("#"):
            yield start + reader.line_num, cells


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower()))


def _run(cells: dict[str, str], line: int) -> dict[str, object]:
    if not (family := cells.pop("family")):
        raise ValueError(f"line {line} has no family. Name one in each row.")
    program = cells.pop("program", "") or _COPIES.sub("", family)
    figures = {name: _number(name, text, line) for name, text in cells.items()}
    if not LOWEST_MHZ <= (mhz := figures["frequency_mhz"]) <= HIGHEST_MHZ:
        raise ValueError(f"line {line} has frequency_mhz {mhz:g}, which no CPU has. Give it in MHz, such as 1800.")
    # The model has figures of its own beside the counters, so these get names that cannot clash.
    counters = {f"counter {name}": value for name, value in figures.items() if name not in COLUMNS}
    run = {"family": family, "program": program, "frequency_mhz": round(mhz)}
    return run | {"seconds": figures["seconds"], "joules": figures["joules"]} | counters


def _number(name: str, text: str, line: int) -> float:
    is_counter = name not in COLUMNS
    if is_counter and text.lower() in _NO_VALUE:
        return nan
    try:
        value = float(text)
    except ValueError:
        value = nan
    if 0 < value < inf or (is_counter and value == 0):
        return value
    fix = "of 0 or more, or remove the column if it is no counter" if is_counter else "above 0"
    raise ValueError(f"line {line} has {name} {text[:40]!r}. Write a plain number with a decimal point, {fix}.")
