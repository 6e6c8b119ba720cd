from pathlib import Path

import click

from job_submit.cli.invocation import Invocation, pass_invocation
from job_submit.reports.output import say


@click.group()
def command() -> None:
    """Write the files that slurmctld runs, for a site that is set up by hand."""


@command.command()
@click.argument("directory", type=click.Path(path_type=Path, file_okay=False))
@click.option("--edit", is_flag=True, help="Add slurmfit to the site's own job_submit.lua, and keep a backup.")
@pass_invocation
def install(invocation: Invocation, directory: Path, edit: bool) -> None:
    """Write slurmfit.lua and slurmfit-epilog into DIRECTORY, the one that holds slurm.conf."""
    from feature_store.slurm.limits_reader import EMPTY_EPILOG, EPILOG_NAME, PROLOG_NAME, TASK_PROLOG_NAME
    from job_submit.hook import site_script
    from job_submit.hook.install import hook_writes

    directory = directory.absolute()
    path = directory / site_script.SITE_HOOK_NAME
    *_, backup = [write.apply() for write in hook_writes(invocation.config, directory, edit)]
    # All of this may be appended to the script, whose last line may be unfinished. So it is all Lua.
    say()
    say(f"-- Wrote {site_script.MODULE_NAME} and {EPILOG_NAME} in {directory}. slurm.conf needs:")
    say("--   JobSubmitPlugins=lua")
    say(f"--   EpilogSlurmctld={directory / EPILOG_NAME}")
    say("-- Unless you have an Epilog, add this too, or freed nodes wait for the next round of scheduling:")
    say(f"--   Epilog={EMPTY_EPILOG}")
    say("-- Lending needs this wherever a partition has a node that does not lend:")
    say(f"--   PrologSlurmctld={directory / PROLOG_NAME}")
    say("-- Only lower CPU frequencies need this, with the file on every node:")
    say(f"--   TaskProlog={directory / TASK_PROLOG_NAME}")
    if backup:
        say(f"-- Added slurmfit to {path}. The file as it was is {backup}.")
    script, lines = path.read_bytes(), site_script.last_lines(directory)
    if site_script.names_module(script):
        # slurmctld loads the module again only when job_submit.lua is newer.
        path.touch()
    else:
        say(f"-- {path} is yours and was left as it is. Run this command again with --edit to add slurmfit to it.")
        if site_script.still_compiles(script, script + b"\n" + lines.encode()):
            say("-- Add this at its end instead, if you prefer and the file always runs to its end:")
            click.echo(lines, nl=False)
