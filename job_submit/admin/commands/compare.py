from pathlib import Path

import click
import msgspec

from job_submit.admin.history_options import export_options
from job_submit.admin.invocation import Invocation, pass_invocation
from job_submit.admin.output import format_options, print_records, progress_bar


@click.command()
@export_options()
@format_options
@pass_invocation
def command(invocation: Invocation, files: tuple[Path, ...], columns: str | None, style: str | None) -> None:
    """Score rival predictors on exports, or else the store: trained on the first 70%, scored on the rest."""
    from job_submit.admin.history import load_one_history
    from trainer.comparison import compare

    history = load_one_history(invocation, files, columns)
    with progress_bar("Training rivals", None) as advance:
        results = compare(history.runs, advance)
    results.sort(key=lambda result: (result.target, result.score if "error" in result.metric else -result.score))
    table = {
        "Target": lambda result: result["target"],
        "Predictor": lambda result: result["predictor"],
        "Metric": lambda result: result["metric"],
        "Score": lambda result: f"{result['score']:.3f}",
        "Jobs": lambda result: result["jobs"],
    }
    print_records(style, map(msgspec.structs.asdict, results), table)
