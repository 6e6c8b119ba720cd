from pathlib import Path
from typing import Any, cast

import click

from job_submit.cli.history_options import export_options
from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import format_options, print_records, progress_bar


@click.command()
@export_options()
@format_options
@pass_invocation
def command(invocation: Invocation, files: tuple[Path, ...], columns: str | None, style: str | None) -> None:
    """Score rival predictors on exports, or else the store: trained on the first 70%, scored on the rest."""
    from job_submit.cli.history import load_one_history
    from trainer.evaluation.comparison import compare

    history = load_one_history(invocation, files, columns)
    with progress_bar("Training rivals", None) as advance:
        results = compare(list(history.runs), advance)
    table = {
        "Target": lambda result: result["target"],
        "Predictor": lambda result: result["predictor"],
        "Metric": lambda result: result["metric"],
        "Score": lambda result: f"{result['score']:.3f}",
        "Jobs": lambda result: result["jobs"],
    }
    print_records(style, cast(list[dict[str, Any]], results.to_dict("records")), table)
