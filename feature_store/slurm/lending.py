"""What Slurm shows of lending: its settings, and the word that the plugin leaves in its node's comment."""

import re
from collections import Counter
from enum import StrEnum

WORD = "slurmfit_node"
# Before the node's name, in the name of the reservation that closes it while a job waits there.
CLOSING_PREFIX = "slurmfit_"


class Plugin(StrEnum):
    LENDS = "lends"
    # A loan is safe there, but without the agent it waits until there is room for its whole request.
    NO_AGENT = "no_agent"
    # It holds jobs to their limits, but cgroup.conf does not let it lend.
    LOADED = "loaded"
    ABSENT = "absent"
    # Its slurmd has not registered since slurmctld started.
    UNKNOWN = "unknown"


_ANNOUNCED = (Plugin.LENDS, Plugin.NO_AGENT, Plugin.LOADED)


def word_of(node: dict[str, str]) -> str:
    """What the plugin last wrote, or nothing. As the comment's first word, it is not a key of its own."""
    return node.get(WORD) or node.get("Comment", "").partition(f"{WORD}=")[2]


def plugin_on(node: dict[str, str]) -> Plugin:
    """For a record of `scontrol show node`. The word counts only if the slurmd that runs now wrote it."""
    if not (started := node.get("SlurmdStartTime", "")).isdecimal():
        return Plugin.UNKNOWN
    word = word_of(node)
    return next((each for each in _ANNOUNCED if word == f"{started},{each}"), Plugin.ABSENT)


def settings_against_lending(settings: dict[str, str]) -> list[str]:
    """Those of slurm.conf that hold a job to its booking, or that suspend and resume jobs on their own account."""
    found = {
        "OverMemoryKill": "overmemorykill" in settings.get("JobAcctGatherParams", "").lower(),
        "VSizeFactor": number_in(settings, "VSizeFactor", 0) > 0,
        "PreemptMode=GANG": "GANG" in settings.get("PreemptMode", "").upper(),
    }
    return [name for name, is_set in found.items() if is_set]


def may_lend(node: dict[str, str]) -> bool:
    """Whether a node lends, or did when it last ran. The controller keeps the comment of one that is down or off."""
    is_away = re.search(r"DOWN|POWER|NOT_RESPONDING|\*", node.get("State", "")) or plugin_on(node) == Plugin.UNKNOWN
    return plugin_on(node) == Plugin.LENDS or bool(is_away and word_of(node).endswith(f",{Plugin.LENDS}"))


def lending_partitions(nodes: list[dict[str, str]], prolog_installed: bool) -> set[str]:
    """The prolog sends a job with a loan back from any other node, which pays while most jobs are not sent back."""
    lending, others = Counter[str](), Counter[str]()
    for node in nodes:
        (lending if may_lend(node) else others).update(filter(None, node.get("Partitions", "").split(",")))
    return {name for name, count in lending.items() if others[name] <= (count if prolog_installed else 0)}


def number_in(settings: dict[str, str], name: str, default: float) -> float:
    """Slurm prints each with a unit, which differs between releases."""
    match = re.match(r"\d+(\.\d+)?", settings.get(name, ""))
    return float(match[0]) if match else default
