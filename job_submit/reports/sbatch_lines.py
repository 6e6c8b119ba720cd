"""Writes the #SBATCH lines that advice and reports suggest."""

from math import ceil

from feature_store.units import MINUTE, format_mib, format_seconds


def sbatch_lines(memory_mib: float | None, time_s: float | None, memory_option: str = "--mem") -> list[str]:
    """Rounded up to figures that a person would write."""
    lines = []
    if memory_mib:
        step = 1024 if memory_mib > 4096 else 50
        lines.append(f"#SBATCH {memory_option}={format_mib(ceil(memory_mib / step) * step)}")
    if time_s:
        step = 30 * MINUTE if time_s > 240 * MINUTE else 5 * MINUTE if time_s > 20 * MINUTE else MINUTE
        lines.append(f"#SBATCH --time={format_seconds(ceil(time_s / step) * step)}")
    return lines
