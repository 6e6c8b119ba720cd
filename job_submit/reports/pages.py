"""What each page shows."""

from collections.abc import Iterator, Sequence

import pandas as pd

from feature_store.slurm.limits import SiteLimits
from job_submit.config.settings import Settings
from job_submit.replay.tuning import BudgetPoint
from job_submit.reports import job_tables, plots, tables
from job_submit.reports.answer import answer, answer_tables, answered_for, opening_figures
from job_submit.reports.document import Document, Part, Section, html_of
from job_submit.reports.explanation import decision_lines
from job_submit.reports.job_report import JobReport
from job_submit.reports.output import printable
from job_submit.reports.summary import Overview, since_switched_on
from job_submit.reports.tables import Table
from job_submit.reports.timeline_plots import timeline_plots


def overview_part(
    title: str, summary: Overview, jobs: pd.DataFrame, settings: Settings, limits: SiteLimits | None = None
) -> Part:
    shown, recent = opening_figures(summary, settings), since_switched_on(jobs)
    details = {name: list(map(Section, listed)) for name, listed in tables.details(summary, settings, shown).items()}
    details[tables.WASTERS].insert(0, Section(tables.wasters_table(jobs, limits)))
    details["How good the limits are"] = [
        Section(Table("Use against requests and limits"), plots.request_errors(recent)),
        Section(Table("Predicted against actual risk"), plots.risk_calibration(recent)),
    ]
    opening = [*_busy_cpus(summary), *map(Section, answer_tables(summary.bottleneck))]
    verdict = answer(summary.bottleneck) if summary.headline.basis == "replay" else ""
    return Part(f"{title}: cluster {summary.cluster}", f"{summary.headline.covers}.", opening, shown, details, verdict)


def _busy_cpus(summary: Overview) -> Iterator[Section]:
    if summary.work:
        yield Section(Table("Busy CPUs"), plots.busy_cpus(summary.work.busy_cpus), wide=True)
    elif summary.bottleneck:
        name, first = next(iter(answered_for(summary.bottleneck).items()))
        title = "Busy CPUs with a full queue" + f", in {name}" * (len(summary.bottleneck.partitions) > 1)
        if first.busy_cpus:
            yield Section(Table(title), plots.busy_cpus(first.busy_cpus, is_simulated=True), wide=True)


def empty_document(title: str, cluster: str, why: str) -> Document:
    return Document(title, [Part(f"{title}: cluster {cluster}", f"There is nothing to show: {why}")])


def job_document(job: JobReport) -> Document:
    sections = [
        Section(job_tables.findings_table(job), points=job_tables.finding_points(job)),
        Section(job_tables.runs_table(job)),
    ]
    for run in job.runs:
        sections.append(Section(job_tables.timeline_table(job, run), timeline_plots(run)))
        sections += map(Section, (job_tables.series_table(job, run), job_tables.nodes_table(job, run)))
    if story := job.decision:
        sections.append(Section(Table("Forecast"), plots.forecast_curves(story)))
        sections.append(Section(Table("Decision"), lines=[printable(line) for line in decision_lines(story)]))
    title = f"Job {job.job_id}"
    return Document(title, [Part(title, job_tables.lead(job), sections, job_tables.job_figures(job))])


def tuning_page(cluster: str, points: Sequence[BudgetPoint], chosen: BudgetPoint) -> str:
    sections = [
        Section(tables.budget_table(points), plots.budget_curve(points, chosen)),
        Section(Table("Configuration for the chosen point"), lines=chosen.lines),
    ]
    lead = f"{chosen.score.jobs:,} jobs with a measured peak."
    return html_of(Document("Budgets", [Part(f"Budgets: cluster {cluster}", lead, sections)]))
