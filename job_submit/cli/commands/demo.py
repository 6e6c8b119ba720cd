from pathlib import Path

import click

from job_submit.cli.history_options import OUTPUT


@click.command()
@click.option("--html", type=OUTPUT, help="Where to write the report.  [default: a new temporary file]")
@click.option("--runs", type=click.IntRange(300), default=1500, show_default=True, help="How many jobs to generate.")
def command(html: Path | None, runs: int) -> None:
    """Run the whole path on generated history, with no Slurm or database server, and write a report."""
    from job_submit.cli.demo.steps import demonstrate

    demonstrate(html, runs)
