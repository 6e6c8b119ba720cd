"""What lending and the agent need from cgroup.conf."""

import os
import re
from contextlib import suppress
from math import ceil
from pathlib import Path

from feature_store.slurm.lending import number_in

# Slurm's default, in MiB.
MIN_RAM_SPACE = 30
_DEFAULTS = {
    "ConstrainRAMSpace": "no",
    "ConstrainSwapSpace": "no",
    "MinRAMSpace": str(MIN_RAM_SPACE),
    "MaxRAMPercent": "100",
    "MaxSwapPercent": "100",
}
_OTHER_WORDS_FOR_YES = ("true", "up", "1")

# Where slurmd's own configuration is, the last without a slurm.conf of its own.
_USUAL_DIRECTORIES = ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf")


def mount_point() -> str:
    """Read from this node's own file, so that the agent can start while the controller is down."""
    given = os.environ.get("SLURM_CONF")
    for directory in [Path(given).parent] if given else map(Path, _USUAL_DIRECTORIES):
        with suppress(OSError):
            text = re.sub(r"#.*", "", (directory / "cgroup.conf").read_text(errors="replace"))
            if found := re.findall(r'CgroupMountpoint[ \t]*=[ \t]*"?([^\s"]+)', text, re.IGNORECASE):
                return str(Path(found[-1]))
    return "/sys/fs/cgroup"


def as_on_disk(settings: dict[str, str]) -> dict[str, str]:
    """Slurm's settings with those of cgroup.conf read anew: slurmctld shows old ones if only slurmd was restarted."""
    try:
        text = Path(settings.get("SLURM_CONF", "")).parent.joinpath("cgroup.conf").read_text(errors="replace")
    except OSError:
        return settings
    text = re.sub(r"#.*", "", text).lower()
    given = dict(re.findall(r'(\w+)[ \t]*=[ \t]*"?([\w.]+)', text))
    given |= {
        name: "yes" for name, value in given.items() if name.startswith("constrain") and value in _OTHER_WORDS_FOR_YES
    }
    # What an included file sets is known only from slurmctld.
    defaults = _DEFAULTS | settings if re.search(r"^\s*include\s", text, re.MULTILINE) else _DEFAULTS
    return settings | {name: given.get(name.lower(), defaults[name]) for name in _DEFAULTS}


def swap_percent_needed(settings: dict[str, str], min_ram_mib: float, smallest_node_mib: int) -> int | None:
    """None if MaxSwapPercent is high enough. Slurm cannot start a job whose swap limit is under its memory limit."""
    needed = ceil(100 * min_ram_mib / max(1, smallest_node_mib) - number_in(settings, "MaxRAMPercent", 100))
    too_low = settings.get("ConstrainSwapSpace") == "yes" and needed > number_in(settings, "MaxSwapPercent", 100)
    return needed if too_low else None


def lines_for(settings: dict[str, str], node_sizes_mib: list[int]) -> list[str]:
    """For one cgroup.conf that all these nodes share."""
    percent = swap_percent_needed(settings, max(node_sizes_mib), min(node_sizes_mib))
    lines = ["ConstrainRAMSpace=yes", f"MinRAMSpace={max(node_sizes_mib)}"]
    return [*lines, f"MaxSwapPercent={percent}"] if percent else lines
