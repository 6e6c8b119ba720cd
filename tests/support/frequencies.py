"""Made-up runs at several CPU frequencies, of programs that wait for memory to different degrees."""

import random

import pandas as pd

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
