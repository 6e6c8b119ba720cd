from io import TextIOWrapper
from itertools import chain
from pathlib import Path

import click
import msgspec

from job_submit.cli.history_options import OUTPUT, export_options, worker_options, workers_for
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.files import check_writable, replacing, write_report
from job_submit.reports.output import print_json, write_csv


@click.command()
@export_options(required=True)
@click.option(
    "--nodes",
    "nodes_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Saved output of `scontrol show nodes`. Without it, this host's Slurm is asked, or the sizes are guessed.",
)
@click.option("--decisions", type=OUTPUT, help="Write each job's limits and reason as CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON, a line for each cluster.")
@click.option("--html", type=OUTPUT, help="Write the summary as a page with plots.")
@worker_options
@pass_invocation
def command(
    invocation: Invocation,
    files: tuple[Path, ...],
    columns: str | None,
    nodes_file: Path | None,
    decisions: Path | None,
    as_json: bool,
    html: Path | None,
    worker_count: int | None,
    on_slurm: bool,
) -> None:
    """Show what the policy would have done to the jobs in sacct exports or SWF logs. Needs no store."""
    from feature_store.readers.node_sizes import read_nodes
    from job_submit.cli.history import load_history
    from job_submit.cli.replay_nodes import nodes_of, with_node_size
    from job_submit.replay.scores import job_table
    from job_submit.replay.ways import replay_with_gains
    from job_submit.reports.replay_summary import limits_of, summarise_replay
    from job_submit.reports.text import print_summary

    inputs = {file.resolve() for file in (*files, nodes_file) if file}
    for path in filter(None, (decisions, html)):
        if path.resolve() in inputs:
            raise click.UsageError(f"{path} is one of the exports; name another file for the output.")
        check_writable(path)
    config, given = invocation.config, read_nodes(nodes_file) if nodes_file else None
    results, summaries, limits = [], [], []
    for history in load_history(invocation, files, columns):
        nodes, workers = nodes_of(history, given), workers_for(worker_count, on_slurm, len(history.runs))
        jobs, gains = replay_with_gains(history.runs, with_node_size(config, nodes), workers)
        results.append(jobs)
        limits.append(limits_of(nodes))
        summaries.append(
            summarise_replay(history.cluster, jobs, config.settings, history.logged_cpus, gains, nodes, workers)
        )
    if decisions:
        rows = ((job.run.job_id, _plain(job.memory_mib), job.time_limit_s, job.reason) for job in chain(*results))
        with replacing(decisions) as file, TextIOWrapper(file, encoding="utf-8") as text:
            write_csv(text, ("job_id", "memory_mib", "time_limit_s", "reason"), rows)
    if html:
        from job_submit.reports.document import Document, html_of
        from job_submit.reports.pages import overview_part

        parts = [
            overview_part("Replay", summary, job_table(jobs), config.settings, its_limits)
            for summary, jobs, its_limits in zip(summaries, results, limits, strict=True)
        ]
        write_report(html, html_of(Document("Replay", parts)).encode())
    for summary in summaries:
        if as_json:
            print_json(msgspec.to_builtins(summary))
        else:
            print_summary(summary, config.settings)


def _plain(size: float | None) -> float | None:
    return int(size) if size and size == int(size) else size
