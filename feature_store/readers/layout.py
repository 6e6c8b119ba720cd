"""Finds an export's header, and splits its lines into cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from feature_store.errors import SlurmfitError
from feature_store.readers.columns import EXPORT_COMMAND, FREE_TEXT, JOB_ID, canonical, is_known, may_hold, shape_of

Line = tuple[int, str]
HEADER_WITHIN_LINES = 50
MAX_STRAY_DELIMITERS = 200

_FIRST_DELIMITER = re.compile(r'\s*"?[A-Za-z]+"? *([^\w" ]+|_+| )')
_RULER = re.compile(r"-+(?: +-+)+ *")


class Layout:
    """Cells between delimiters, as sacct -P and -p print them."""

    def __init__(self, names: Sequence[str], delimiter: str = "|", padded: bool = False) -> None:
        self.columns = [canonical(name) for name in names]
        self.delimiter = delimiter
        self.id_index = self.columns.index("jobid" if "jobid" in self.columns else "jobidraw")
        self._padded = padded
        # Of day, month and year in dates such as 07/04/2025, if known.
        self.date_order: str | None = None

    def plain_row(self, line: str) -> list[str] | None:
        """A short cut to `row`, for a whole line with nothing odd about it."""
        if self._padded or '"' in line or line[-1:] != "\n":
            return None
        cells = line[:-1].split(self.delimiter)
        return cells if len(cells) == len(self.columns) and JOB_ID.fullmatch(cells[self.id_index]) else None

    def split(self, text: str) -> list[str]:
        cells = text.split(self.delimiter)
        # Spreadsheets quote cells. sacct never does, so elsewhere a quote is part of a name.
        if '"' in text and (self.delimiter in ",;\t" or len(cells) != len(self.columns) or cells[0][:1] == '"'):
            cells = self._unquoted(text) or cells
        return [cell.strip() for cell in cells] if self._padded else cells

    def _unquoted(self, text: str) -> list[str] | None:
        if len(self.delimiter) != 1:
            return None
        try:
            cells = next(csv.reader([text], delimiter=self.delimiter, skipinitialspace=self._padded, strict=True))
        except csv.Error:
            return None
        return cells if len(cells) == len(self.columns) else None

    def row(self, text: str) -> list[str] | None:
        """The cells of a whole row, or None if the text is not one."""
        cells = self.split(text)
        if len(cells) == len(self.columns):
            return cells if JOB_ID.fullmatch(cells[self.id_index].strip()) else None
        if not 0 < len(cells) - len(self.columns) <= MAX_STRAY_DELIMITERS:
            return None
        fitted = self._fit(cells, check_text=True) or self._fit(cells, check_text=False)
        # A spreadsheet may pad rows with empty cells.
        if (not fitted or self.delimiter in ",;\t") and not "".join(cells[len(self.columns) :]):
            return self._fit(cells[: len(self.columns)], check_text=False) or fitted
        return fitted

    def cut_columns(self, cells: list[str]) -> list[str]:
        """Those whose value sacct shortened."""
        return []

    def makes_sense(self, cells: list[str]) -> bool:
        return self._fit(cells, check_text=False) is not None

    def _fit(self, pieces: list[str], check_text: bool) -> list[str] | None:
        """Give the surplus pieces to columns that can hold a delimiter, so that every other column makes sense."""
        surplus = len(pieces) - len(self.columns)
        # Surplus used so far -> the cells that got there. Earlier columns take as little as they can.
        paths: dict[int, list[str]] = {0: []}
        # But SubmitLine takes as much as it can, since no piece of it may be stored as a name.
        line_index = self.columns.index("submitline") if "submitline" in self.columns else len(self.columns)
        for index, column in enumerate(self.columns):
            shape = shape_of(column) if check_text or column not in FREE_TEXT else None
            stretches = may_hold(column, self.delimiter)
            reached: dict[int, list[str]] = {}
            if index > line_index:
                paths = dict(sorted(paths.items(), key=lambda path: -len(path[1][line_index])))
            for used, cells in paths.items():
                for total in range(used, surplus + 1 if stretches else used + 1):
                    if total not in reached:
                        cell = self.delimiter.join(pieces[index + used : index + total + 1])
                        if shape is None or shape.fullmatch(cell):
                            reached[total] = [*cells, cell]
            paths = reached
        return paths.get(surplus)


class FixedWidthLayout(Layout):
    """Cells under the dashes of sacct's default format."""

    def __init__(self, header: str, ruler: str) -> None:
        self._spans = [match.span() for match in re.finditer("-+", ruler)]
        super().__init__([header[start:end] for start, end in self._spans], " ", padded=True)

    def split(self, text: str) -> list[str]:
        # sacct pads to a width in bytes. A name that was not UTF-8 has become one character for each bad byte.
        raw = text.replace("\ufffd", "?").encode()
        return [raw[start:end].decode(errors="replace").strip() for start, end in self._spans]

    def cut_columns(self, cells: list[str]) -> list[str]:
        return [
            column
            for column, cell, (start, end) in zip(self.columns, cells, self._spans, strict=False)
            if cell.endswith("+") and len(cell.encode()) >= end - start
        ]


def find_layout(lines: Iterator[Line], columns: Sequence[str] = ()) -> tuple[Layout, Iterator[Line]]:
    """Return the layout and the lines below the header."""
    head = list(islice(lines, HEADER_WITHIN_LINES))
    if head and "\0" in head[0][1]:
        raise SlurmfitError("it is not UTF-8 text. Save a workbook or UTF-16 file as CSV in UTF-8.")
    for index, (_, text) in enumerate(head):
        below = head[index + 1][1].rstrip("\n") if index + 1 < len(head) else ""
        if layout := header_layout(text.rstrip("\n"), below):
            return layout, chain(head[index + 1 :], lines)
    if not any(text.strip() for _, text in head):
        raise SlurmfitError(f"it is empty. Export history with: {EXPORT_COMMAND}")
    if not columns and any(sum(map(is_known, map(canonical, re.split("[|,;\t ]", text)))) > 2 for _, text in head):
        raise SlurmfitError(f"its header row has no JobID column. Export it again with: {EXPORT_COMMAND}")
    if not columns:
        raise SlurmfitError(
            "it has no header row with JobID. Export it again without -n, or name the columns with --columns."
        )
    return _named_layout(columns, [text.rstrip("\n") for _, text in head]), chain(head, lines)


def header_layout(text: str, below: str = "") -> Layout | None:
    if "jobid" not in canonical(text.replace("%", "")):
        return None
    if _RULER.fullmatch(below):
        return FixedWidthLayout(text, below) if re.search(r"\bJobID(Raw)?\b", text, re.IGNORECASE) else None
    # Prefer the usual delimiters: a header may start with an empty cell, or have spaces in its names.
    found = _FIRST_DELIMITER.match(text)
    for delimiter in ([found[1]] if found else []) + list("|,;\t"):
        names = text.split(delimiter)
        known = [name for name in map(canonical, names) if is_known(name)]
        if len(known) >= 2 and {"jobid", "jobidraw"} & set(known) and "" not in names[1:2]:
            return Layout(names, delimiter, padded=any(name != name.strip() for name in names))
    return None


def _named_layout(columns: Sequence[str], texts: list[str]) -> Layout:
    if not {"jobid", "jobidraw"} & {canonical(name) for name in columns}:
        raise SlurmfitError("--columns does not name JobID. Give the list that followed sacct's -o.")
    delimiters = dict.fromkeys("|\x1f\t;," + re.sub(r"[\w\s:.-]", "", "".join(texts))[:50])
    # sacct -p ends each row with one more delimiter.
    layouts = [Layout([*columns, *extra], delimiter) for delimiter in delimiters for extra in ([], [""])]
    best = max(layouts, key=lambda layout: sum(len(layout.split(text)) == len(layout.columns) for text in texts))
    if not any(best.row(text) for text in texts):
        raise SlurmfitError(f"its rows do not have the {len(columns)} delimited columns that --columns names.")
    return best
