from collections import Counter
from pathlib import Path

import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import format_options, percent, print_records, warn

_FILE = click.Path(path_type=Path)


@click.group()
def command() -> None:
    """Find the CPU frequency at which a job uses least energy."""


@command.command()
@click.option("--train", type=_FILE, metavar="FILE", help="Runs at several frequencies to learn from. [default: FILE]")
@click.argument("file", type=_FILE)
@format_options
@pass_invocation
def choose(invocation: Invocation, train: Path | None, file: Path, style: str | None) -> None:
    """Choose a frequency within energy.max_slowdown for each family in FILE, from its runs at the top frequency.

    Both files are CSV, with the columns family, frequency_mhz, seconds and joules, and one for each counter.
    """
    from trainer.energy.choice import choose_frequencies
    from trainer.energy.measurements import read_measurements

    max_slowdown, runs = invocation.config.settings.energy.max_slowdown, read_measurements(file)
    choices = choose_frequencies(read_measurements(train) if train else runs, runs, max_slowdown)
    fields = ("frequency_mhz", "expected_saving", "expected_slowdown")
    records = ({"family": family} | {name: getattr(each, name) for name in fields} for family, each in choices.items())
    table = {
        "Family": lambda choice: choice["family"],
        "MHz": lambda choice: choice["frequency_mhz"],
        "Saving": lambda choice: percent(choice["expected_saving"]),
        "Slowdown": lambda choice: percent(choice["expected_slowdown"]),
    }
    print_records(style, records, table)
    for doubt, count in Counter(each.doubt for each in choices.values() if each.doubt).items():
        warn(f"chose the top frequency for {count:,} of {len(choices):,} families, because {doubt}.")
