"""A document as a PDF, with text that can be selected and plots that stay vectors."""

import io
from collections.abc import Sequence
from itertools import zip_longest

from fpdf import FPDF, FontFace, XPos, YPos

from job_submit.reports.document import SHORT_CELL, Document, Section
from job_submit.reports.fonts import bundled_font, installed_font_with
from job_submit.reports.headline import Figure
from job_submit.reports.output import printable, printable_lines
from job_submit.reports.plots import SIZE_INCHES, WIDE_INCHES
from job_submit.reports.tables import Table

# Matplotlib brings these fonts, and its plots ask for the first by name.
SANS, MONO = "DejaVu Sans", "DejaVu Sans Mono"
FONT_FILES = {(SANS, ""): "DejaVuSans", (SANS, "B"): "DejaVuSans-Bold", (MONO, ""): "DejaVuSansMono"}
BLACK, GREY, BLUE, PALE = "#1c2329", "#55606a", "#1f6fb2", "#dde2e6"
# Lengths are in points.
MARGIN, GAP, CELL_PADDING, TABLE_FONT, LINE_SPACING = 42, 10, 3, 7, 1.4
# A row cannot continue on the next page.
MOST_CELL_LETTERS, MOST_CELL_LINES = 200, 4


class _Pdf(FPDF):
    def __init__(self) -> None:
        super().__init__(unit="pt", format="A4")
        for (family, style), name in FONT_FILES.items():
            self.add_font(family, style, bundled_font(name))
        self._added_fonts: dict[str, str] = {}
        self.set_fallback_fonts([SANS], exact_match=False)
        # Otherwise "{nb}" in a job's name would become the number of pages.
        self.alias_nb_pages("")
        self.set_margin(MARGIN)
        self.set_draw_color(PALE)
        self.c_margin = 0

    def footer(self) -> None:
        self.set_y(-MARGIN + GAP)
        self._use_font(7, GREY)
        self.cell(0, text=f"slurmfit, page {self.page_no()}", align="R")

    def _use_font(self, size: float, colour: str = BLACK, style: str = "", family: str = SANS) -> None:
        self.set_font(family, style, size)
        self.set_text_color(colour)

    def _drawable(self, text: str) -> str:
        """A letter that no font has would be dropped, so it is written as an escape."""
        return "".join(
            each if each == "\n" or self._has_letter(each) else each.encode("unicode_escape").decode()
            for each in printable_lines(text)
        )

    def _has_letter(self, letter: str) -> bool:
        """Adds an installed font if it takes one."""
        if ord(letter) in self.current_font.cmap or self.get_fallback_font(letter):  # type: ignore[union-attr]
            return True
        if (path := installed_font_with(letter)) and path not in self._added_fonts:
            self._added_fonts[path] = f"added{len(self._added_fonts)}"
            self.add_font(self._added_fonts[path], "", path)
            self.set_fallback_fonts([SANS, *self._added_fonts.values()], exact_match=False)
        return bool(self.get_fallback_font(letter))

    def paragraph(self, text: str, size: float, colour: str = BLACK, style: str = "", family: str = SANS) -> None:
        if text:
            self._use_font(size, colour, style, family)
            self.multi_cell(
                0, LINE_SPACING * size, self._drawable(text), align="L", new_x=XPos.LMARGIN, new_y=YPos.NEXT
            )

    def _keep_together(self, height: float) -> None:
        if self.will_page_break(height):
            self.add_page()

    def add_figures(self, figures: Sequence[Figure]) -> None:
        across = 3 if len(figures) % 3 == 0 else 2
        width = (self.epw + GAP) / across - GAP
        for first in range(0, len(figures), across):
            self._keep_together(100)
            top = bottom = self.y + GAP
            lefts = [MARGIN + column * (width + GAP) for column in range(min(across, len(figures) - first))]
            for left, figure in zip(lefts, figures[first:], strict=False):
                self.set_margins(left + GAP, MARGIN, self.w - left - width + GAP)
                self.set_y(top + GAP / 2)
                self.paragraph(figure.label, 9, style="B")
                self.paragraph(figure.value, 14, BLUE, "B")
                self.paragraph(figure.detail, 8, GREY)
                bottom = max(bottom, self.y + GAP / 2)
            for left in lefts:
                self.rect(left, top, width, bottom - top)
            self.set_margin(MARGIN)
            self.set_y(bottom)

    def add_section(self, section: Section) -> None:
        width, inches = (self.epw, WIDE_INCHES) if section.wide else ((self.epw - GAP) / 2, SIZE_INCHES)
        height = width * inches[1] / inches[0]
        self.ln(1.5 * GAP)
        # A title stays with the start of what it names.
        self._keep_together(50 + (height if section.plots and not section.table.rows else 0))
        self.paragraph(section.table.title, 11, style="B")
        self.paragraph(section.table.note, 8.5, GREY)
        for label, text in section.points:
            self.ln(GAP / 2)
            self._keep_together(40)
            self.paragraph(label, 9, style="B")
            self.paragraph(text, 9)
        if section.table.rows:
            self._add_table(section.table)
        for pair in zip_longest(section.plots[::2], section.plots[1::2]):
            self._keep_together(height + GAP / 2)
            top = self.y + GAP / 2
            for column, plot in enumerate(filter(None, pair)):
                self.image(io.BytesIO(plot.encode()), MARGIN + column * (width + GAP), top, width, height)
            self.set_y(top + height)
        self.paragraph("\n".join(section.lines), 7.5, family=MONO)

    def _add_table(self, table: Table) -> None:
        self._use_font(TABLE_FONT)
        rows = [[_shortened(self._drawable(cell)) for cell in row] for row in table.rows]
        with self.table(
            col_widths=[self._column_width(name, cells) for name, *cells in zip(table.header, *rows, strict=True)],
            borders_layout="HORIZONTAL_LINES",
            headings_style=FontFace(color=GREY),
            line_height=LINE_SPACING * TABLE_FONT,
            padding=(CELL_PADDING / 2, CELL_PADDING, CELL_PADDING / 2, 0),
            text_align="LEFT",
            v_align="TOP",
        ) as drawn:
            for row in (table.header, *rows):
                drawn.row(row)

    def _column_width(self, name: str, cells: Sequence[str]) -> float:
        """Relative to the other columns. Headings and prose wrap, so that figures need not."""
        pieces = [*name.split(), *(line[:SHORT_CELL] for cell in cells for line in cell.split("\n"))]
        return max(map(self.get_string_width, pieces), default=0) + 3 * CELL_PADDING


def _shortened(cell: str) -> str:
    kept = "\n".join(cell[:MOST_CELL_LETTERS].split("\n")[:MOST_CELL_LINES])
    return kept if kept == cell else f"{kept}…"


def pdf_of(document: Document) -> bytes:
    pdf = _Pdf()
    pdf.set_title(f"slurmfit: {printable(document.title)}")
    for part in document.parts:
        pdf.add_page()
        pdf.paragraph(part.heading, 16, style="B")
        pdf.paragraph(part.lead, 9, GREY)
        pdf.add_figures(part.figures)
        for section in filter(None, part.sections):
            pdf.add_section(section)
        if details := [section for sections in part.details.values() for section in sections if section]:
            pdf.add_page()
            pdf.paragraph("Details", 16, style="B")
        for section in details:
            pdf.add_section(section)
    return bytes(pdf.output())
