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
from job_submit.reports.output import printable
from job_submit.reports.summary import Summary
from job_submit.reports.tables import Table


class Section(NamedTuple):
    title: str
    table: Table | None = None
    plots: Sequence[Markup] = ()
    note: str = ""
    lines: Sequence[str] = ()


def _page(title: str, parts: Sequence[tuple[str, str, Sequence[Section]]]) -> str:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters["printable"] = lambda text: "\n".join(map(printable, text.split("\n")))
    return environment.get_template("page.html").render(title=title, parts=parts)


def _of(table: Table, drawn: Iterable[Markup] = (), if_empty: str = "") -> Section:
    return Section(table.title, table if table.rows else None, list(drawn), "" if table.rows else if_empty)


def jobs_page(title: str, clusters: Sequence[tuple[Summary, pd.DataFrame]], settings: Settings) -> str:
    parts = []
    for summary, jobs in clusters:
        first, last = (format_time(time)[:10] for time in (jobs.submit_time.min(), jobs.end_time.max()))
        sections = [
            _of(tables.harm_table(summary, settings), plots.harm_over_time(jobs, settings)),
            _of(tables.victims_table(summary)),
            Section("Savings over time", plots=list(plots.savings_over_time(jobs))),
            *map(_of, tables.score_tables(summary)),
            Section("How wrong requests are", plots=list(plots.request_errors(jobs))),
            Section("Predicted against actual risk", plots=list(plots.risk_calibration(jobs))),
            _of(tables.control_table(jobs), if_empty="These jobs include no enforced job, or no control group."),
            _of(tables.wasters_table(jobs)),
            _of(tables.reasons_table(summary)),
        ]
        lead = f"{summary.jobs:,} jobs, {first} to {last}. {summary.caveat}"
        parts.append((f"{title}: cluster {summary.cluster}", lead, sections))
    return _page(title, parts)


def job_page(story: Explanation) -> str:
    title = f"Job {story.job_id or story.token}"
    sections = [
        Section("Forecast", plots=list(plots.forecast_curves(story))),
        Section("Decision", lines=list(explanation_lines(story))),
    ]
    return _page(title, [(title, f"{story.name}, of {story.user}", sections)])


def tuning_page(cluster: str, points: Sequence[BudgetPoint], chosen: BudgetPoint) -> str:
    sections = [
        _of(tables.budget_table(points), plots.budget_curve(points, chosen)),
        Section("Configuration for the chosen point", lines=chosen.lines),
    ]
    lead = f"{chosen.score.jobs:,} jobs with a measured peak."
    return _page("Budgets", [(f"Budgets: cluster {cluster}", lead, sections)])
