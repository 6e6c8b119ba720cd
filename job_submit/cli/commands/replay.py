from contextlib import ExitStack
from pathlib import Path

import click
import msgspec

from job_submit.cli.history_options import OUTPUT, export_options
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import print_json, progress_bar, write_csv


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
@pass_invocation
def command(
    invocation: Invocation,
    files: tuple[Path, ...],
    columns: str | None,
    nodes_file: Path | None,
    decisions: Path | None,
    as_json: bool,
    html: Path | None,
) -> None:
    """Show what the policy would have done to the jobs in sacct exports or SWF logs. Needs no store."""
    from feature_store.readers.node_sizes import read_nodes
    from job_submit.cli.history import load_history
    from job_submit.cli.replay_nodes import nodes_of, with_node_size
    from job_submit.replay.scores import job_table
    from job_submit.replay.ways import replay_with_gains
    from job_submit.reports.summary import limits_of, summarise_replay
    from job_submit.reports.text import print_summary

    given = read_nodes(nodes_file) if nodes_file else None
    config, histories = invocation.config, load_history(invocation, files, columns)
    nodes = {history.cluster: nodes_of(history, given) for history in histories}
    inputs = {file.resolve() for file in (*files, nodes_file) if file}
    if clash := next((out for out in (decisions, html) if out and out.resolve() in inputs), None):
        raise click.UsageError(f"{clash} is one of the exports; name another file for the output.")
    with ExitStack() as stack:
        # Opened first, so that a bad path shows before the work is done.
        csv_file, html_file = (
            path and stack.enter_context(path.open("w", encoding="utf-8")) for path in (decisions, html)
        )
        with progress_bar("Replaying", sum(len(history.runs) for history in histories)) as advance:
            played = [
                replay_with_gains(each.runs, with_node_size(config, nodes[each.cluster]), advance) for each in histories
            ]
            results, gains = zip(*played, strict=True)
        if csv_file:
            rows = (
                (job.run.job_id, _plain(job.memory_mib), job.time_limit_s, job.reason)
                for jobs in results
                for job in jobs
            )
            write_csv(csv_file, ("job_id", "memory_mib", "time_limit_s", "reason"), rows)
        with progress_bar("Playing the other rules and the queue", None):
            summaries = [
                summarise_replay(
                    history.cluster, jobs, config.settings, history.logged_cpus, gained, nodes[history.cluster]
                )
                for history, jobs, gained in zip(histories, results, gains, strict=True)
            ]
        if html_file:
            from job_submit.reports.document import Document, html_of
            from job_submit.reports.pages import overview_part

            parts = [
                overview_part("Replay", each, job_table(jobs), config.settings, limits_of(nodes[each.cluster]))
                for each, jobs in zip(summaries, results, strict=True)
            ]
            html_file.write(html_of(Document("Replay", parts)))
    for summary in summaries:
        if as_json:
            print_json(msgspec.to_builtins(summary))
        else:
            print_summary(summary, config.settings)


def _plain(size: float | None) -> float | None:
    return int(size) if size and size == int(size) else size
