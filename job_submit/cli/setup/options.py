"""The options that `setup` and `uninstall` share."""

import click

from job_submit.cli.filters import F


def change_options(command: F) -> F:
    command = click.option("-y", "--yes", is_flag=True, help="Do not ask.")(command)
    command = click.option("--json", "as_json", is_flag=True, help="With --dry-run: print JSON Lines.")(command)
    return click.option("--dry-run", is_flag=True, help="Only print the changes.")(command)
