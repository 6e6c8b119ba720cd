"""Checks that the nodes' plugin, cgroup.conf and `memory.lend` agree."""

from collections.abc import Iterator

from feature_store.slurm import commands as slurm
from feature_store.slurm.lending import (
    Plugin,
    lending_partitions,
    may_lend,
    number_in,
    plugin_on,
    settings_against_lending,
    word_of,
)
from feature_store.slurm.limits_reader import PROLOG_NAME, has_prolog
from job_submit.cli.checks.findings import PROBLEM, WARNING, Finding, finding
from job_submit.config.loading import Config

_NAMES_SHOWN = 5
_INSTALL = "Install slurmfit-agent there, or read `journalctl -u slurmfit-plugin`, and check plugstack.conf."


def check_lending(settings: dict[str, str], config: Config) -> Iterator[Finding]:
    """Says nothing at a site that has not begun to lend."""
    nodes = [node for node in slurm.show("node") if node.get("Partitions")]
    yield from _check_limits(settings, nodes)
    in_rules = any(
        isinstance(memory := rule.overrides.get("memory"), dict) and memory.get("lend")
        for rule in config.rule_set.rules
    )
    if (config.settings.memory.lend or in_rules) and any(map(word_of, nodes)):
        yield _check_nodes_lend(settings, nodes)


def _check_limits(settings: dict[str, str], nodes: list[dict[str, str]]) -> Iterator[Finding]:
    min_ram_mib = number_in(settings, "MinRAMSpace", 0) if settings.get("ConstrainRAMSpace") == "yes" else 0
    running = [node for node in nodes if plugin_on(node) != Plugin.UNKNOWN]
    bare = [node for node in running if plugin_on(node) == Plugin.ABSENT]
    # A floor of half a node is no site's own setting, and hardly a limit.
    if unlimited := [node for node in running if 2 * min_ram_mib >= int(node["RealMemory"])]:
        found = f"is {min_ram_mib:.0f} MiB, so without the plugin jobs have no memory limit on {_names(unlimited)}"
        status = PROBLEM if Plugin.ABSENT in map(plugin_on, unlimited) else WARNING
        yield Finding("MinRAMSpace", status, found, "Take it out, once every node has this release's plugin or none.")
    if any(map(word_of, running)):
        yield finding("lending plugin", not bare, f"on {_names(running)}", f"not on {_names(bare)}", _INSTALL, WARNING)


def _check_nodes_lend(settings: dict[str, str], nodes: list[dict[str, str]]) -> Finding:
    if names := " and ".join(settings_against_lending(settings)):
        found = f"loans cannot be kept with {names}, so nothing is lent"
        return Finding("lending", PROBLEM, found, f"Take {names} out of slurm.conf, or set memory.lend = false.")
    if not (others := [node for node in nodes if not may_lend(node)]):
        return finding("lending", True, "in every partition", "", "")
    lending = lending_partitions(nodes, has_prolog(settings))
    closed = {name for node in others for name in node["Partitions"].split(",")} - lending
    states = {plugin_on(node) for node in others}
    if Plugin.ABSENT in states:
        fix = _INSTALL
    elif Plugin.LOADED in states:
        fix = "Use task/cgroup and proctrack/cgroup, set ConstrainRAMSpace=yes in cgroup.conf, and restart slurmd."
    elif Plugin.NO_AGENT in states:
        fix = "Start slurmfit-agent there."
    else:
        fix = "Start slurmd there."
    if lending_partitions(nodes, True) != lending:
        fix += f" To lend on the other nodes meanwhile, set PrologSlurmctld to {PROLOG_NAME}."
    if closed:
        found = f"not in {', '.join(sorted(closed))}, since no loan is known to work on {_names(others)}"
    else:
        found = f"in every partition, but a job with a loan is sent back if it is given {_names(others)}"
    return Finding("lending", WARNING if lending else PROBLEM, found, fix)


def _names(nodes: list[dict[str, str]]) -> str:
    shown, more = ", ".join(node["NodeName"] for node in nodes[:_NAMES_SHOWN]), len(nodes) - _NAMES_SHOWN
    return f"{shown} and {more:,} more nodes" if more > 0 else shown
