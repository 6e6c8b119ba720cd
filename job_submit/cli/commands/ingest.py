import time
from pathlib import Path

import click

from feature_store.errors import SlurmfitError
from job_submit.cli.filters import Moment
from job_submit.cli.history_options import export_options
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.config.formulas import formulas_in
from job_submit.reports.output import progress_bar, say


@click.command()
@export_options()
@click.option("-S", "--starttime", "since", type=Moment(), help="With no file: read sacct from this time.")
@pass_invocation
def command(invocation: Invocation, files: tuple[Path, ...], columns: str | None, since: float | None) -> None:
    """Read sacct exports into the store; with no file, what is new in sacct."""
    from feature_store.db.erasure import remove_expired, remove_expired_reports
    from feature_store.db.ingest import refresh_all_features, store_runs
    from feature_store.db.pull import pull
    from feature_store.readers.accounting import DEFAULT_SAMPLE_INTERVAL_S
    from feature_store.readers.counts import ReadCounts
    from feature_store.slurm import commands as slurm
    from job_submit.cli.history import ExportFile, warn_of_gaps
    from trainer.training.registry import refresh_size_models

    if files and since is not None:
        raise click.UsageError("-S is for reading from sacct, not from a file.")
    settings, store, now = invocation.config.settings, invocation.store, time.time()
    slurm_settings = slurm.settings_if_reachable() if files else slurm.settings()
    cluster = settings.cluster or slurm_settings.get("ClusterName") or invocation.cluster_name
    interval_s = settings.ingest.sample_interval or slurm.sample_interval_s(slurm_settings) or DEFAULT_SAMPLE_INTERVAL_S
    invocation.catch_up()
    total = 0

    def report(name: str, counts: ReadCounts, stored: int, expect_peaks: bool) -> None:
        nonlocal total
        total += stored
        say(
            f"{name}: read {counts.rows:,} rows, {counts.runs:,} runs; stored {stored:,}; "
            f"{counts.runs - stored - counts.forgotten:,} already known; skipped {counts.skipped.total():,}"
            + (f"; left out {counts.forgotten:,} of forgotten users" if counts.forgotten else "")
        )
        warn_of_gaps(name, counts, expect_peaks)

    try:
        for path in files:
            file = ExportFile(path, columns, interval_s)
            stored = store_runs(store, file.runs(), cluster, now, file.counts)
            report(str(path), file.counts, stored, not file.swf_header)
        if not files and cluster:
            counts = ReadCounts()
            stored = pull(store, cluster, interval_s, int(now), counts, None if since is None else int(since))
            report("sacct", counts, stored, expect_peaks=counts.runs > 100)
    except SlurmfitError:
        # What was stored before a bad file must still reach the server.
        refresh_all_features(store)
        raise
    with progress_bar("Updating features", total or None) as advance:
        refresh_all_features(store, advance)
    with store.transaction() as connection:
        remove_expired_reports(connection, settings.ingest.report_retention, now, cluster)
    if settings.ingest.retention:
        with store.transaction() as connection:
            if removed := remove_expired(connection, settings.ingest.retention, now, cluster):
                say(f"removed {removed:,} runs that were past their retention")
    # Last, because removing a user's runs also removes their size models.
    refresh_size_models(store, formulas_in(invocation.config), invocation.config.policy_version)
