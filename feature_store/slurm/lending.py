"""What Slurm shows of lending: its settings, and the words that the plugin and the agent leave in comments."""

import re
from enum import StrEnum
from typing import NamedTuple

_WORD = "slurmfit_node"
_EVICTION_WORD = "slurmfit_evicted"
EVICTED = "evicted from a full node"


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
    return node.get(_WORD) or node.get("Comment", "").partition(f"{_WORD}=")[2]


def plugin_on(node: dict[str, str]) -> Plugin:
    """For a record of `scontrol show node`. The word counts only if the slurmd that runs now wrote it."""
    if not (started := node.get("SlurmdStartTime", "")).isdecimal():
        return Plugin.UNKNOWN
    word = word_of(node)
    return next((each for each in _ANNOUNCED if word == f"{started},{each}"), Plugin.ABSENT)


class Eviction(NamedTuple):
    """The word that the agent adds to a job's AdminComment before it requeues it, for the epilog."""

    # What the requeue makes the job's count of restarts, so that the word is void if the requeue fails.
    restarts: int
    # The requeue sets the job's own figure to 0.
    used_s: int

    def __str__(self) -> str:
        return f"{_EVICTION_WORD}={self.restarts}-{self.used_s}"


def find_eviction(admin_comment: str) -> Eviction | None:
    match = re.search(rf"{_EVICTION_WORD}=(\d{{1,9}})-(\d{{1,10}})", admin_comment)
    return Eviction(int(match[1]), int(match[2])) if match else None


def settings_against_lending(settings: dict[str, str]) -> list[str]:
    """Those of slurm.conf that hold a job to its booking, whatever its cgroup allows."""
    found = {
        "OverMemoryKill": "overmemorykill" in settings.get("JobAcctGatherParams", "").lower(),
        "VSizeFactor": number_in(settings, "VSizeFactor", 0) > 0,
        # It hides the eviction of a step from the epilog.
        "enable_stepmgr": "enable_stepmgr" in settings.get("SlurmctldParameters", "").lower(),
    }
    return [name for name, is_set in found.items() if is_set]


def number_in(settings: dict[str, str], name: str, default: float) -> float:
    """Slurm prints each with a unit, which differs between releases."""
    match = re.match(r"\d+(\.\d+)?", settings.get(name, ""))
    return float(match[0]) if match else default
