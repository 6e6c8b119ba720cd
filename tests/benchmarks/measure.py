import os
import re
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    peak_mib: float
    # Of the command and its children. The peak is that of the largest of them.
    cpu_s: float
    # Of all of them together, sampled. Pages that they share count once.
    all_mib: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak_mib:.0f} MiB ({self.all_mib:.0f} in all)"


def cost_of(command, **options):
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options)
    ended, samples = threading.Event(), [0]

    def sample():
        while not ended.wait(1):
            samples.append(_tree_mib(process.pid))

    threading.Thread(target=sample, daemon=True).start()
    _, status, usage = os.wait4(process.pid, 0)
    seconds, peak_mib = time.perf_counter() - started, usage.ru_maxrss / 1024
    ended.set()
    assert not status, command
    return Cost(seconds, peak_mib, cpu_s=usage.ru_utime + usage.ru_stime, all_mib=max(peak_mib, *samples))


def _tree_mib(pid):
    with suppress(OSError):
        own_kib = sum(map(int, re.findall(r"\nPss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())))
        children = [
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        ]
        return own_kib / 1024 + sum(map(_tree_mib, children))
    return 0


def median_cost(command, **options):
    return sorted(cost_of(command, **options) for _ in range(9))[4]


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def word(number):
    """A name for a number, in letters, since digits do not tell families apart."""
    return "".join(chr(ord("k") + int(digit)) for digit in str(number))
