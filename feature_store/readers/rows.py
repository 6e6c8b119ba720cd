"""Puts an export's lines together into rows, although names and submit lines may hold newlines."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple, TextIO

from feature_store.errors import SlurmfitError
from feature_store.readers.columns import FREE_TEXT, JOB_ID
from feature_store.readers.layout import Layout, Line, header_layout

MAX_LINE_LENGTH = 2**20
MAX_LINES_IN_ROW = 200


class Damaged(NamedTuple):
    """A line that is part of no row."""

    text: str
    cut_short: bool


Item = list[str] | Layout | Damaged


def numbered_lines(stream: TextIO) -> Iterator[Line]:
    number = 0
    try:
        while text := stream.readline(MAX_LINE_LENGTH + 1):
            number += 1
            if len(text) > MAX_LINE_LENGTH:
                raise SlurmfitError(
                    f"line {number} is longer than {MAX_LINE_LENGTH:,} characters, the limit. "
                    "Export again without SubmitLine, or remove that line."
                )
            yield number, text
    except EOFError:
        # A gzip file that breaks off reads as a last line with nothing in it.
        yield number + 1, ""


def read_rows(layout: Layout, lines: Iterator[Line]) -> Iterator[tuple[int, Item]]:
    """Yield rows, damaged lines, and the new layout wherever another export follows."""
    # A row waits for the next one, because its last cell may go on in the lines between.
    held: tuple[int, list[str]] | None = None
    strays: list[Line] = []
    ended_cleanly = True
    for number, line in lines:
        if held and not strays and (cells := layout.plain_row(line)):
            yield held
            held = (number, cells)
            continue
        ended_cleanly = line.endswith("\n")
        text = line[:-1] if ended_cleanly else line
        cells = layout.row(text) if ended_cleanly or not _lost_its_unit(layout, text) else None
        header = None if cells else header_layout(text.lstrip("\ufeff"))
        if not cells and not header and len(strays) < MAX_LINES_IN_ROW:
            if line and not strays and _is_filler(layout, text):
                continue
            strays.append((number, text))
            continue
        if strays:
            yield from _mend(layout, held, strays, cells, cut_short=False)
            strays = []
        elif held:
            yield held
        held = (number, cells) if cells else None
        if header and header.columns != layout.columns:
            layout = header
            yield number, layout
        elif not cells and not header:
            strays = [(number, text)]
    yield from _mend(layout, held, strays, None, cut_short=not ended_cleanly)


def read_exact_rows(layout: Layout, stream: Iterable[str]) -> Iterator[tuple[int, Item]]:
    """Rows of any length, for a delimiter that no cell holds and a first column without newlines."""
    in_row, first_number, missing = len(layout.columns) - 1, 0, 0
    held: list[str] = []
    # The last item ends the last row.
    for number, line in enumerate(chain(stream, [None]), start=1):
        if line is None or (missing <= 0 and layout.delimiter in line):
            text = "".join(held).removesuffix("\n")
            if text:
                yield (
                    first_number,
                    Damaged(text, False) if missing or not first_number else text.split(layout.delimiter),
                )
            held, first_number, missing = [], number, in_row
        if line:
            held.append(line)
            missing -= line.count(layout.delimiter)


def _is_filler(layout: Layout, text: str) -> bool:
    """A blank line, a spreadsheet's empty row, or the dashes under a header."""
    if layout.delimiter not in text and "--" not in text:
        return not text.strip(" \t\x1a")
    return not text.replace(layout.delimiter, "").strip(' \t"-')


def _lost_its_unit(layout: Layout, text: str) -> bool:
    """Whether a file's unterminated last line breaks off inside a size, as in 9000 of 9000000K."""
    if layout.columns[-1] not in ("maxrss", "reqmem") or text[-1:] not in tuple("0123456789."):
        return False
    # sacct prints bare sizes only in bytes, which are whole pages.
    last_cell = layout.split(text)[-1]
    return not last_cell.isdigit() or int(last_cell[:20]) % 1024 != 0


def _mend(
    layout: Layout, held: tuple[int, list[str]] | None, strays: list[Line], following: list[str] | None, cut_short: bool
) -> list[tuple[int, Item]]:
    if held and strays and not layout.makes_sense(held[1]):
        # Delimiters in a name can make the first of a row's lines look whole.
        cells, used = _join(layout, [(held[0], layout.delimiter.join(held[1])), *strays])
        held, strays = (held[0], cells or held[1]), strays[used - 1 :]
    items: list[tuple[int, Item]] = [held] if held else []
    text_columns = [index for index, column in enumerate(layout.columns) if column in FREE_TEXT]
    last_column = len(layout.columns) - (1 if layout.columns[-1] else 2)
    index = 0
    while index < len(strays):
        number, text = strays[index]
        is_cut = cut_short and index == len(strays) - 1
        cells, used = _join(layout, strays[index:]) if text_columns else (None, 1)
        previous = items[-1][1] if items else None
        if cells:
            items.append((number, cells))
        elif is_cut or _starts_like_a_row(layout, text):
            items.append((number, Damaged(text, is_cut)))
        elif last_column in text_columns and isinstance(previous, list):
            if text:
                previous[last_column] += "\n" + (text if layout.columns[-1] else text.removesuffix(layout.delimiter))
            if "submitline" in layout.columns and layout.delimiter in text:
                # It may be the submit line that went on.
                previous[:] = layout.row(layout.delimiter.join(previous)) or previous
        elif 0 in text_columns and following:
            following[0] = "\n".join([*(text for _, text in strays[index:]), following[0]])
            break
        elif not _is_filler(layout, text):
            items.append((number, Damaged(text, False)))
        index += used
    return items


def _join(layout: Layout, strays: list[Line]) -> tuple[list[str] | None, int]:
    """The row that starts at the first line, and how many lines it takes."""
    text = strays[0][1]
    if layout.delimiter not in text and not text.startswith('"'):
        return None, 1
    for used, (_, more) in enumerate(strays[1:], start=2):
        if len(text) > MAX_LINE_LENGTH:
            break
        text += "\n" + more
        if cells := layout.row(text):
            # A newline anywhere else means that these lines do not belong together.
            in_text = all(
                "\n" not in cell or name in FREE_TEXT for name, cell in zip(layout.columns, cells, strict=True)
            )
            return (cells, used) if in_text else (None, 1)
    return None, 1


def _starts_like_a_row(layout: Layout, text: str) -> bool:
    cells = layout.split(text)
    return len(cells) > layout.id_index + 1 and JOB_ID.fullmatch(cells[layout.id_index]) is not None
