"""What Slurm shows of lending: its settings, and the words that the plugin and the agent leave in comments."""

import re
from enum import StrEnum

_WORD = "slurmfit_node"
_EVICTION_WORD = "slurmfit_evicted="


class Plugin(StrEnum):
    LENDS = "lends"
    # It holds jobs to their limits, but cgroup.conf does not let it lend.
    LOADED = "loaded"
    ABSENT = "absent"
    # Its slurmd has not registered since slurmctld started.
    UNKNOWN = "unknown"


def word_of(node: dict[str, str]) -> str:
    """What the plugin last wrote, or nothing. As the comment's first word, it is not a key of its own."""
    return node.get(_WORD) or node.get("Comment", "").partition(f"{_WORD}=")[2]


def plugin_on(node: dict[str, str]) -> Plugin:
    """For a record of `scontrol show node`. The word counts only if the slurmd that runs now wrote it."""
    if not (started := node.get("SlurmdStartTime", "")).isdecimal():
        return Plugin.UNKNOWN
    word = word_of(node)
    return next((each for each in (Plugin.LENDS, Plugin.LOADED) if word == f"{started},{each}"), Plugin.ABSENT)


def eviction_word(restarts: int) -> str:
    """The agent adds it to AdminComment before a requeue. It has the count of restarts that the requeue will give."""
    return f"{_EVICTION_WORD}{restarts}"


def has_eviction_word(admin_comment: str, restarts: int | None = None) -> bool:
    """With `restarts`, whether it is for the requeue that gave that count."""
    counts = re.findall(rf"{_EVICTION_WORD}(\d+)", admin_comment)
    return bool(counts) if restarts is None else str(restarts) in counts


def settings_against_lending(settings: dict[str, str]) -> list[str]:
    """Those of slurm.conf that hold a job to its booking, whatever its cgroup allows."""
    found = {
        "OverMemoryKill": "overmemorykill" in settings.get("JobAcctGatherParams", "").lower(),
        "VSizeFactor": number_in(settings, "VSizeFactor", 0) > 0,
    }
    return [name for name, is_set in found.items() if is_set]


def number_in(settings: dict[str, str], name: str, default: float) -> float:
    """Slurm prints each with a unit, which differs between releases."""
    match = re.match(r"\d+(\.\d+)?", settings.get(name, ""))
    return float(match[0]) if match else default
