from pathlib import Path

import click

from feature_store.slurm import commands as slurm
from job_submit.node import cgroup_conf
from job_submit.node import install as plugin
from job_submit.reports.output import say


@click.group()
def command() -> None:
    """Set up compute nodes to lend memory."""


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
    help="The site's own MinRAMSpace, which the plugin applies once cgroup.conf no longer can.",
)
def install(directory: Path, slurm_prefix: Path | None, min_ram_space: int) -> None:
    """Build the lending plugin, and write it and slurmfit-plugstack.conf into DIRECTORY."""
    directory, prefix = directory.absolute(), slurm_prefix or plugin.default_prefix()
    plugin.install(directory, prefix, min_ram_space)
    major, minor = plugin.release_of(prefix)
    say(f"Wrote {plugin.PLUGIN_NAME} and {plugin.PLUGSTACK_NAME} in {directory}, for Slurm {major}.{minor:02}.")
    say("Every host that reads plugstack.conf needs them at that path, login nodes too.")
    say("First add this to plugstack.conf, restart slurmd, and check the nodes with `slurmfit doctor`:")
    say(f"  include {directory / plugin.PLUGSTACK_NAME}")
    say("Then set this in cgroup.conf, and restart slurmd again. Without the plugin, it takes away all memory limits:")
    settings = slurm.settings_if_reachable()
    if sizes := [int(node["RealMemory"]) for node in slurm.show("node")] if settings else []:
        for line in cgroup_conf.lines_for(cgroup_conf.as_on_disk(settings), sizes):
            say(f"  {line}")
    else:
        say("  ConstrainRAMSpace=yes")
        say("  MinRAMSpace=<the largest RealMemory of any node>")
        say("Slurm did not answer. Run this again where it does, since nodes of unequal size may need more settings.")
    say("Last, start slurmfit-agent on each node. A node lends only while its agent runs.")
