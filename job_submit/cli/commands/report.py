from pathlib import Path
from typing import Any

import click
import msgspec

from feature_store.errors import SlurmfitError
from job_submit.cli.filters import conditions, filter_options
from job_submit.cli.history_options import OUTPUT
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import print_json, say, warn

NO_RUNS = "the store has no such job runs. Run `slurmfit ingest`, or widen the filters."


@click.command()
@filter_options
@click.option("--html", type=OUTPUT, help="Write one self-contained page with plots.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@pass_invocation
def command(invocation: Invocation, /, html: Path | None, as_json: bool, **filters: Any) -> None:
    """Report on the site, a user (-u) or a job (-j). Without -S, on the last 90 days of history."""
    from feature_store.db import schema
    from job_submit.reports import live
    from job_submit.reports.explanation import explain
    from job_submit.reports.summary import node_size_mib, summarise
    from job_submit.reports.text import print_summary

    invocation.catch_up()
    settings, cluster = invocation.config.settings, filters["cluster"] or invocation.cluster
    with invocation.store.transaction() as connection:
        if html and filters["job_id"] and "," not in filters["job_id"]:
            from job_submit.reports.pages import job_page

            html.write_text(job_page(explain(connection, cluster, filters["job_id"])), encoding="utf-8")
            return say(f"wrote {html}")
        if filters["start"] is None and not filters["job_id"]:
            filters["start"] = live.default_start(connection, cluster, filters["end"])
        limits, selected = (
            live.stored_limits(connection, cluster),
            conditions(schema.runs, filters | {"cluster": cluster}),
        )
        jobs = live.read_jobs(connection, selected, node_size_mib(settings, limits))
    title = f"Report for {filters['user']}" if filters["user"] else "Report"
    if jobs.empty and html:
        from job_submit.reports.pages import empty_page

        # A page that is published on a timer must not keep old figures.
        html.write_text(empty_page(title, cluster, NO_RUNS), encoding="utf-8")
        warn(NO_RUNS)
        return say(f"wrote {html}")
    if jobs.empty:
        raise SlurmfitError(NO_RUNS)
    summary = summarise(cluster, jobs, settings, limits)
    if html:
        from job_submit.reports.pages import jobs_page

        html.write_text(jobs_page(title, [(summary, jobs)], settings), encoding="utf-8")
        say(f"wrote {html}")
    elif as_json:
        print_json(msgspec.to_builtins(summary))
    else:
        print_summary(summary, settings)
