"""python -m tests.benchmarks.replay [TRACE ...] [--jobs N ...] [--beside PROGRAM]"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.benchmarks.ingest import export, show
from tests.benchmarks.measure import cost_of
from tests.support.site import SLURMFIT, Site


def replay_cost(program, path):
    with Site(program=program, assume_rerunnable=None) as site:
        return cost_of(site.command("replay", path.absolute()), env=site.environment | {"TZ": "UTC"})


def compare(title, path, beside):
    show(title, ours := replay_cost(SLURMFIT, path))
    if beside:
        show(f"  {beside}", replay_cost(beside, path), ours)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("traces", type=Path, nargs="*")
    parser.add_argument("--jobs", type=int, nargs="+", default=[], help="also replay so many generated jobs with peaks")
    parser.add_argument("--beside", metavar="PROGRAM", help="also measure this slurmfit, such as the last release")
    arguments = parser.parse_args()
    for path in arguments.traces:
        compare(path.name, path, arguments.beside)
    for count in arguments.jobs:
        with TemporaryDirectory() as directory:
            with (path := Path(directory, "export.psv")).open("w") as file:
                file.writelines(export(count))
            compare(f"{count:,} generated jobs", path, arguments.beside)


if __name__ == "__main__":
    main()
