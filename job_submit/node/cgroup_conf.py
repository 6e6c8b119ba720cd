"""What lending needs in cgroup.conf."""

from math import ceil

from feature_store.slurm.lending import number_in

# Slurm's default, in MiB.
MIN_RAM_SPACE = 30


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
