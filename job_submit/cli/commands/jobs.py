from pathlib import Path
from typing import Any

import click

from feature_store.records import Run
from feature_store.units import format_mib, format_seconds, format_time
from job_submit.cli.filters import conditions, filter_options
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import format_options, print_records, say, warn


def _record(run: Run) -> dict[str, Any]:
    return {
        "cluster": run.cluster,
        "job_id": run.job_id,
        "user": run.user,
        "name": run.name,
        "state": run.state,
        "nodes": run.nodes,
        "cpus": run.cpus,
        "requested_memory_mib": run.requested_memory_mib and round(run.requested_memory_mib),
        "peak_memory_mib": run.peak_memory_mib and (round(run.peak_memory_mib, 2) or 0.01),
        "time_limit_s": run.time_limit_s,
        "elapsed_s": run.elapsed_s,
        "submit_time": format_time(run.submit_time),
        "peak_trusted": run.peak_trusted,
        "out_of_memory": run.out_of_memory,
        "gpus": run.gpus,
        "gpu_utilisation": run.gpu_utilisation and round(run.gpu_utilisation, 3),
        "gpu_memory_mib": run.gpu_memory_mib and round(run.gpu_memory_mib, 2),
        "peak_source": run.peak_source,
    }


@click.command()
@filter_options
@format_options
@click.option("--parquet", type=click.Path(path_type=Path, dir_okay=False), help="Write a file that ingest reads back.")
@pass_invocation
def command(invocation: Invocation, /, style: str | None, parquet: Path | None, **filters: Any) -> None:
    """List the stored job runs. Memory is per node."""
    from feature_store.db import schema
    from feature_store.db.run_table import read_runs

    filters["cluster"] = filters["cluster"] or invocation.config.settings.cluster
    with invocation.store.transaction() as connection:
        runs = read_runs(connection, *conditions(schema.runs, filters))
        if parquet:
            from feature_store.readers.parquet import write_parquet

            return say(f"wrote {write_parquet(runs, parquet):,} runs to {parquet}")
        table = {
            "JobID": lambda job: job["job_id"],
            "User": lambda job: job["user"],
            "Submit": lambda job: job["submit_time"][:19],
            "State": lambda job: job["state"],
            "CPUs": lambda job: job["cpus"],
            "ReqMem": lambda job: format_mib(job["requested_memory_mib"]),
            "Peak": lambda job: format_mib(job["peak_memory_mib"]) + "?" * (not job["peak_trusted"]),
            "PeakFrom": lambda job: job["peak_source"],
            "Timelimit": lambda job: format_seconds(job["time_limit_s"]),
            "Elapsed": lambda job: format_seconds(job["elapsed_s"]),
            "JobName": lambda job: job["name"],
        }
        if not print_records(style, map(_record, runs), table):
            warn("the store has no such job runs. Run `slurmfit ingest`, or widen the filters.")
