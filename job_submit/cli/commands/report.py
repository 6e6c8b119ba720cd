import os
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from feature_store.errors import SlurmfitError
from job_submit.cli.filters import conditions, filter_options, single_job
from job_submit.cli.history_options import OUTPUT
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.files import write_report
from job_submit.reports.output import print_json, say, warn

if TYPE_CHECKING:
    from job_submit.reports.document import Document
    from job_submit.reports.job_report import JobAnswer

NO_RUNS = "the store has no such job runs. Run `slurmfit ingest`, or widen the filters."
FOR_ADMINS = "Only admins, who can read the store, have other reports. For a job of your own, give -j JOBID alone."
SERVICE_TIMEOUT_S = 60


@click.command()
@filter_options
@click.option("--html", type=OUTPUT, help="Write one self-contained page with plots.")
@click.option("--pdf", type=OUTPUT, help="Write that page as a PDF.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@pass_invocation
def command(invocation: Invocation, /, html: Path | None, pdf: Path | None, as_json: bool, **filters: Any) -> None:
    """Report on the site, a user (-u) or a job (-j). Without -S, on the last 90 days of history."""
    if html and pdf and os.path.realpath(html) == os.path.realpath(pdf):
        raise click.UsageError("--html and --pdf name the same file. Give each its own.")
    job_id, others = single_job(filters), filters | {"job_id": None}
    if not job_id:
        return _show_jobs(invocation, filters, html, pdf, as_json)
    answer = (_from_store if _can_read_store(invocation) else _from_service)(invocation, job_id, others)
    _show_job(answer, html, pdf, as_json)


def _can_read_store(invocation: Invocation) -> bool:
    """An analyst may have a login to the database, and no access to `state_dir`."""
    if invocation.is_admin or not invocation.config.settings.database:
        return invocation.is_admin
    try:
        with invocation.store.transaction():
            return True
    except SlurmfitError:
        return False


def _from_store(invocation: Invocation, job_id: str, filters: dict[str, Any]) -> "JobAnswer":
    from feature_store.db import schema
    from job_submit.reports.job_report import report_job

    invocation.catch_up()
    cluster = filters["cluster"] or invocation.cluster
    with invocation.store.transaction() as connection:
        selected = conditions(schema.runs, filters | {"cluster": cluster})
        return report_job(connection, invocation.config.settings, cluster, job_id, conditions=selected)


def _from_service(invocation: Invocation, job_id: str, filters: dict[str, Any]) -> "JobAnswer":
    from job_submit.advice.client import ask

    if any(filters.values()):
        raise SlurmfitError(f"the advice service takes no filter but -j. {FOR_ADMINS}")
    answer = ask(invocation.config.settings.advice, "report", {"job_id": job_id}, SERVICE_TIMEOUT_S)
    # Only now, because it brings in pandas, for which a refusal need not wait.
    from job_submit.reports.job_report import JobAnswer

    try:
        return msgspec.convert(answer, JobAnswer)
    except msgspec.ValidationError as error:
        raise SlurmfitError(
            f"cannot read the advice service's answer: {error}. Ask your admin to run one release on both hosts."
        ) from None


def _show_job(answer: "JobAnswer", html: Path | None, pdf: Path | None, as_json: bool) -> None:
    from job_submit.reports.job_tables import print_job

    if html or pdf:
        from job_submit.reports.pages import job_document

        _write(job_document(answer.job), html, pdf)
    elif not answer.summary:
        job_id = answer.job.job_id
        raise SlurmfitError(f"the store has no finished run of job {job_id} yet. See `slurmfit explain {job_id}`.")
    elif as_json:
        print_json(msgspec.to_builtins(answer.summary) | {"job": msgspec.to_builtins(answer.job)})
    else:
        print_job(answer.job)


def _show_jobs(
    invocation: Invocation, filters: dict[str, Any], html: Path | None, pdf: Path | None, as_json: bool
) -> None:
    from feature_store.db import schema
    from job_submit.reports import live
    from job_submit.reports.estimates import estimate_gains
    from job_submit.reports.summary import node_size_mib, since_switched_on, summarise
    from job_submit.reports.text import print_summary
    from job_submit.reports.work_done import work_done

    try:
        invocation.catch_up()
        store = invocation.store
        settings, cluster = invocation.config.settings, filters["cluster"] or invocation.cluster
    except (SlurmfitError, PermissionError):
        if invocation.is_admin:
            raise
        raise SlurmfitError(f"you cannot read the store. {FOR_ADMINS}") from None
    with store.transaction() as connection:
        if filters["start"] is None and not filters["job_id"]:
            filters["start"] = live.default_start(connection, cluster, filters["end"])
        limits, selected = (
            live.stored_limits(connection, cluster),
            conditions(schema.runs, filters | {"cluster": cluster}),
        )
        node_mib = node_size_mib(settings, limits)
        jobs = live.read_jobs(connection, selected, node_mib)
        gains = estimate_gains(connection, selected, invocation.config, node_mib)
        work = None
        # What ran in freed memory depends on every job of a node.
        if len(jobs) and not any(value for name, value in filters.items() if name not in ("start", "end", "cluster")):
            recent, end = since_switched_on(jobs), filters["end"] or inf
            span = max(filters["start"], recent.submit_time.min()), end
            runs = live.read_placed_runs(connection, [*selected, schema.runs.c.end_time > int(span[0])])
            trial, nodes = live.latest_trial(connection, cluster, end), limits.nodes if limits else {}
            work = work_done(runs, recent, nodes, span, trial, settings.report)
    title = f"Report for {filters['user']}" if filters["user"] else "Report"
    if jobs.empty and (html or pdf):
        from job_submit.reports.pages import empty_document

        # A page that is published on a timer must not keep old figures.
        _write(empty_document(title, cluster, NO_RUNS), html, pdf)
        return warn(NO_RUNS)
    if jobs.empty:
        raise SlurmfitError(NO_RUNS)
    summary = summarise(cluster, jobs, settings, limits, gains, work=work)
    if html or pdf:
        from job_submit.reports.document import Document
        from job_submit.reports.pages import overview_part

        _write(Document(title, [overview_part(title, summary, jobs, settings, limits)]), html, pdf)
    elif as_json:
        print_json(msgspec.to_builtins(summary))
    else:
        print_summary(summary, settings)


def _write(document: "Document", html: Path | None, pdf: Path | None) -> None:
    if html:
        from job_submit.reports.document import html_of

        write_report(html, html_of(document).encode())
        say(f"wrote {html}")
    if pdf:
        from job_submit.reports.pdf import pdf_of

        write_report(pdf, pdf_of(document))
        say(f"wrote {pdf}")
