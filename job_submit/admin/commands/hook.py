from pathlib import Path

import click

from job_submit.admin.invocation import Invocation, pass_invocation
from job_submit.admin.output import say


@click.group()
def command() -> None:
    """Set up the files that slurmctld runs."""


@command.command()
@click.argument("directory", type=click.Path(path_type=Path, file_okay=False))
@pass_invocation
def install(invocation: Invocation, directory: Path) -> None:
    """Write slurmfit.lua and slurmfit-epilog into DIRECTORY, the one that holds slurm.conf."""
    from feature_store.limits_survey import EPILOG_NAME
    from job_submit.admin import hook_files

    directory = directory.absolute()
    lines = hook_files.install(invocation.config, directory)
    say(f"-- Wrote {hook_files.MODULE_NAME} and {EPILOG_NAME} in {directory}. slurm.conf needs:")
    say("--   JobSubmitPlugins=lua")
    say(f"--   EpilogSlurmctld={directory / EPILOG_NAME}")
    if lines:
        say(f"-- {directory / hook_files.SITE_HOOK_NAME} is yours and was left as it is. Add this at its end:")
        click.echo(lines, nl=False)
