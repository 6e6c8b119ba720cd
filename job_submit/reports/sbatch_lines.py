"""Writes the #SBATCH lines that advice, reports and digests suggest."""

from math import ceil

from feature_store.units import MINUTE, format_mib, format_seconds

# A request that is suggested from past runs leaves this much room over the largest.
MARGIN = 1.2


def rounded_memory_mib(memory_mib: float) -> int:
    step = 1024 if memory_mib > 4096 else 50
    return ceil(memory_mib / step) * step


def rounded_time_s(time_s: float) -> int:
    step = 30 * MINUTE if time_s > 240 * MINUTE else 5 * MINUTE if time_s > 20 * MINUTE else MINUTE
    return ceil(time_s / step) * step


def sbatch_lines(memory_mib: float | None, time_s: float | None, memory_option: str = "--mem") -> list[str]:
    """Rounded up to figures that a person would write."""
    lines = []
    if memory_mib:
        lines.append(f"#SBATCH {memory_option}={format_mib(rounded_memory_mib(memory_mib))}")
    if time_s:
        lines.append(f"#SBATCH --time={format_seconds(rounded_time_s(time_s))}")
    return lines
