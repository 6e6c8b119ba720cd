"""The content of a page, which the HTML and the PDF both show."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from job_submit.reports.headline import Figure
from job_submit.reports.output import printable_lines
from job_submit.reports.tables import Table

# A longer cell is taken for prose, which may wrap.
SHORT_CELL = 28


class Section:
    """The table gives the title, and may have no rows. `points` are short paragraphs, each with a label."""

    def __init__(
        self,
        table: Table,
        plots: Iterable[Markup] = (),
        lines: Sequence[str] = (),
        points: Sequence[tuple[str, str]] = (),
        wide: bool = False,
    ) -> None:
        self.table, self.plots, self.lines, self.points, self.wide = table, list(plots), lines, points, wide

    def __bool__(self) -> bool:
        return bool(self.table.rows or self.table.note or self.plots or self.lines or self.points)


class Part(NamedTuple):
    heading: str
    lead: str
    sections: Sequence[Section] = ()
    figures: Sequence[Figure] = ()
    # By heading. A browser shows them folded, and a PDF from its second page.
    details: Mapping[str, Sequence[Section]] = {}
    # A replay's page says this first.
    answer: str = ""


class Document(NamedTuple):
    title: str
    parts: Sequence[Part]


def html_of(document: Document) -> str:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters["printable"] = printable_lines
    return environment.get_template("page.html").render(**document._asdict(), short_cell=SHORT_CELL)
