from pathlib import Path

import click

from job_submit.node import cgroup_conf
from job_submit.node import install as plugin
from job_submit.reports.output import say


@click.group()
def command() -> None:
    """Build the lending plugin by hand. The node package does that by itself."""


@command.command()
@click.argument("directory", type=click.Path(path_type=Path, file_okay=False))
@click.option(
    "--slurm-prefix",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="P",
    help="Build against the headers in P/include/slurm.  [default: those of the Slurm on PATH]",
)
@click.option(
    "--min-ram-space",
    type=click.IntRange(0, 2**31),
    default=cgroup_conf.MIN_RAM_SPACE,
    show_default=True,
    metavar="MIB",
    help="The site's own MinRAMSpace, where cgroup.conf still has it raised for an earlier release.",
)
def install(directory: Path, slurm_prefix: Path | None, min_ram_space: int) -> None:
    """Build the lending plugin, and write it and slurmfit-plugstack.conf into DIRECTORY."""
    directory, prefix = directory.absolute(), slurm_prefix or plugin.default_prefix()
    plugin.install(directory, prefix, min_ram_space)
    major, minor = plugin.release_of(prefix)
    say(f"Wrote {plugin.PLUGIN_NAME} and {plugin.PLUGSTACK_NAME} in {directory}, for Slurm {major}.{minor:02}.")
    say("The compute nodes need them at that path. Add this to plugstack.conf, and restart slurmd:")
    # A pattern that matches nothing is no error, so hosts without the plugin are not affected.
    say(f"  include {directory / 'slurmfit-plug*.conf'}")
    say("A node lends only while slurmfit-agent runs there.")
