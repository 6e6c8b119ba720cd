"""Self-contained HTML pages."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from feature_store.units import format_time
from job_submit.config.settings import Settings
from job_submit.replay.tuning import BudgetPoint
from job_submit.reports import plots, tables
from job_submit.reports.explanation import Explanation, explanation_lines
from job_submit.reports.headline import Figure, figures
from job_submit.reports.output import printable
from job_submit.reports.summary import Summary
from job_submit.reports.tables import Table


class Section(NamedTuple):
    """The table gives the title, and may have no rows."""

    table: Table
    plots: Iterable[Markup] = ()
    lines: Sequence[str] = ()


class Part(NamedTuple):
    heading: str
    lead: str
    sections: Sequence[Section] = ()
    figures: Sequence[Figure] = ()


def _page(title: str, *parts: Part) -> str:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters["printable"] = lambda text: "\n".join(map(printable, text.split("\n")))
    return environment.get_template("page.html").render(title=title, parts=parts)


def jobs_page(title: str, clusters: Sequence[tuple[Summary, pd.DataFrame]], settings: Settings) -> str:
    parts = []
    for summary, jobs in clusters:
        first, last = (format_time(time)[:10] for time in (jobs.submit_time.min(), jobs.end_time.max()))
        sections = [
            Section(Table("Savings over time"), plots.savings_over_time(jobs)),
            Section(tables.harm_table(summary, settings), plots.harm_over_time(jobs, settings)),
            *map(Section, (tables.victims_table(summary), tables.changes_table(summary))),
            *map(Section, (*tables.waste_tables(summary), tables.wasters_table(jobs), *tables.score_tables(summary))),
            Section(Table("How wrong requests are"), plots.request_errors(jobs)),
            Section(Table("Predicted against actual risk"), plots.risk_calibration(jobs)),
            *map(Section, (tables.control_table(jobs), tables.reasons_table(summary))),
        ]
        lead = f"{summary.jobs:,} jobs, {first} to {last}. {summary.caveat}"
        parts.append(Part(f"{title}: cluster {summary.cluster}", lead, sections, figures(summary.headline)))
    return _page(title, *parts)


def empty_page(title: str, cluster: str, why: str) -> str:
    return _page(title, Part(f"{title}: cluster {cluster}", f"There is nothing to show: {why}"))


def job_page(story: Explanation) -> str:
    title = f"Job {story.job_id or story.token}"
    sections = [
        Section(Table("Forecast"), plots.forecast_curves(story)),
        Section(Table("Decision"), lines=list(explanation_lines(story))),
    ]
    return _page(title, Part(title, f"{story.name}, of {story.user}", sections))


def tuning_page(cluster: str, points: Sequence[BudgetPoint], chosen: BudgetPoint) -> str:
    sections = [
        Section(tables.budget_table(points), plots.budget_curve(points, chosen)),
        Section(Table("Configuration for the chosen point"), lines=chosen.lines),
    ]
    lead = f"{chosen.score.jobs:,} jobs with a measured peak."
    return _page("Budgets", Part(f"Budgets: cluster {cluster}", lead, sections))
