import os
import subprocess
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    seconds: float
    peak_mib: float
    # Of the command and its children. The peak is that of the largest of them.
    cpu_s: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak_mib:.0f} MiB"


def cost_of(command, **options):
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status, command
    return Cost(
        seconds=time.perf_counter() - started, peak_mib=usage.ru_maxrss / 1024, cpu_s=usage.ru_utime + usage.ru_stime
    )


def median_cost(command, **options):
    return sorted(cost_of(command, **options) for _ in range(9))[4]


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def word(number):
    """A name for a number, in letters, since digits do not tell families apart."""
    return "".join(chr(ord("k") + int(digit)) for digit in str(number))
