"""Made-up runs at several CPU frequencies, of programs that wait for memory to different degrees."""

import random

import pandas as pd

from tests.support.runs import run

TOP_MHZ, LOWER_MHZ = 2400, (2000, 1600)
COMPUTES, WAITS = 1.0, 0.02


def measured(clock_share, mhz, fixed_watts=100):
    """`fixed_watts` is the power that no frequency changes."""
    seconds = 1000 * (1 + clock_share * (TOP_MHZ / mhz - 1))
    watts = fixed_watts + 200 * (mhz / TOP_MHZ) ** 3
    stalls = {"cycles_per_instruction": 5 - 4 * clock_share}
    return {"frequency_mhz": mhz, "seconds": seconds, "joules": seconds * watts} | stalls


def generated_runs(programs=30, fixed_watts=100, shares=(COMPUTES, WAITS, 0.6)):
    noise = random.Random(0)
    rows = []
    for number in range(programs):
        share, name = shares[number % len(shares)] * noise.uniform(0.95, 1.05), f"program{number}"
        rows += [
            {"family": f"{name}-1", "program": name} | measured(share, mhz, fixed_watts)
            for mhz in (TOP_MHZ, *LOWER_MHZ)
        ]
    return pd.DataFrame(rows)


def at_top(**clock_shares):
    return pd.DataFrame(
        {"family": name, "program": name} | measured(share, TOP_MHZ) for name, share in clock_shares.items()
    )


def accounted_run(number, name, clock_share, mhz=None, size=1, **changes):
    """On a whole node of 64 CPUs, with what accounting and the agent measured."""
    figures = measured(clock_share, mhz or TOP_MHZ)
    seconds, cycles = size * figures["seconds"], 64 * size * figures["seconds"] * figures["frequency_mhz"] * 1e6
    usual = {"partition": "main", "cpus": 64, "elapsed_s": round(seconds), "cpu_time_s": round(64 * seconds)}
    usual |= {"energy_j": size * figures["joules"], "cycles": cycles, "frequency_mhz": mhz}
    usual["instructions"] = 64 * size * 1000 * TOP_MHZ * 1e6 / figures["cycles_per_instruction"]
    return run(number, name=name, **usual | changes)


def accounted_history(now, **changes):
    """24 families that also ran at 1600 MHz, on inputs of another size, and `waits` and `computes`, which did not."""
    families = [
        (f"tried{letter}", (WAITS, COMPUTES)[index % 2]) for index, letter in enumerate("abcdefghijklmnopqrstuvwx")
    ]
    listed = [(*family, mhz, size) for family in families for mhz, size in ((None, 1), (1600, 3))]
    listed += [("waits", WAITS), ("computes", COMPUTES)]
    return [
        accounted_run(9000 + number, *each, submit_time=int(now) - 86400 + number, **changes)
        for number, each in enumerate(listed)
    ]
