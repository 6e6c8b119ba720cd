"""What lending and the agent need from cgroup.conf."""

import os
import re
from contextlib import suppress
from pathlib import Path

# Slurm's default, in MiB.
MIN_RAM_SPACE = 30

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
