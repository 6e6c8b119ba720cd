"""What each page shows."""

from collections.abc import Sequence

import pandas as pd

from feature_store.units import format_time
from job_submit.config.settings import Settings
from job_submit.replay.tuning import BudgetPoint
from job_submit.reports import job_tables, plots, tables
from job_submit.reports.document import Document, Part, Section, html_of
from job_submit.reports.explanation import Explanation, explanation_lines
from job_submit.reports.headline import figures
from job_submit.reports.job_report import JobReport
from job_submit.reports.output import printable
from job_submit.reports.summary import Summary
from job_submit.reports.tables import Table
from job_submit.reports.timeline_plots import timeline_plots


def jobs_document(title: str, clusters: Sequence[tuple[Summary, pd.DataFrame]], settings: Settings) -> Document:
    parts = []
    for summary, jobs in clusters:
        first, last = (format_time(time)[:10] for time in (jobs.submit_time.min(), jobs.end_time.max()))
        sections = [
            Section(tables.ways_table(summary)),
            Section(Table("Savings over time"), plots.savings_over_time(jobs)),
            Section(tables.harm_table(summary, settings), plots.harm_over_time(jobs, settings)),
            *map(Section, (tables.victims_table(summary), tables.changes_table(summary))),
            Section(tables.energy_table(summary)),
            *map(Section, (*tables.waste_tables(summary), tables.wasters_table(jobs), *tables.score_tables(summary))),
            Section(Table("How wrong requests are"), plots.request_errors(jobs)),
            Section(Table("Predicted against actual risk"), plots.risk_calibration(jobs)),
            *map(Section, (tables.control_table(jobs), tables.reasons_table(summary))),
        ]
        lead = f"{summary.jobs:,} jobs, {first} to {last}. {summary.caveat}"
        parts.append(Part(f"{title}: cluster {summary.cluster}", lead, sections, figures(summary.headline)))
    return Document(title, parts)


def jobs_page(title: str, clusters: Sequence[tuple[Summary, pd.DataFrame]], settings: Settings) -> str:
    return html_of(jobs_document(title, clusters, settings))


def empty_document(title: str, cluster: str, why: str) -> Document:
    return Document(title, [Part(f"{title}: cluster {cluster}", f"There is nothing to show: {why}")])


def empty_page(title: str, cluster: str, why: str) -> str:
    return html_of(empty_document(title, cluster, why))


def _decision_sections(story: Explanation) -> list[Section]:
    return [
        Section(Table("Forecast"), plots.forecast_curves(story)),
        Section(Table("Decision"), lines=[printable(line) for line in explanation_lines(story)]),
    ]


def job_page(story: Explanation) -> str:
    """The decision alone. `job_document` adds what the job used."""
    title = f"Job {story.job_id or story.token}"
    return html_of(Document(title, [Part(title, f"{story.name}, of {story.user}", _decision_sections(story))]))


def job_document(job: JobReport) -> Document:
    sections = [
        Section(job_tables.findings_table(job), points=job_tables.finding_points(job)),
        Section(job_tables.runs_table(job)),
    ]
    for run in job.runs:
        sections.append(Section(job_tables.timeline_table(job, run), timeline_plots(run)))
        sections += map(Section, (job_tables.series_table(job, run), job_tables.nodes_table(job, run)))
    if job.decision:
        sections += _decision_sections(job.decision)
    else:
        why = "No decision is on record. The hook was not installed, or got no answer from the server."
        sections.append(Section(Table("Decision", note=why)))
    title = f"Job {job.job_id}"
    return Document(title, [Part(title, job_tables.lead(job), sections, job_tables.job_figures(job))])


def tuning_page(cluster: str, points: Sequence[BudgetPoint], chosen: BudgetPoint) -> str:
    sections = [
        Section(tables.budget_table(points), plots.budget_curve(points, chosen)),
        Section(Table("Configuration for the chosen point"), lines=chosen.lines),
    ]
    lead = f"{chosen.score.jobs:,} jobs with a measured peak."
    return html_of(Document("Budgets", [Part(f"Budgets: cluster {cluster}", lead, sections)]))
