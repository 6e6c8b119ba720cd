"""python -m tests.benchmarks.energy FILE [COUNTER...]: choices and predictions for programs that were left out.

FILE is as `slurmfit energy choose` takes it. With counters named, the others are not used.
"""

import sys
from pathlib import Path

import pandas as pd

from job_submit.config.settings import Energy
from trainer.energy.choice import choose_frequencies
from trainer.energy.measurements import read_measurements
from trainer.energy.model import counters_of, held_out_predictions, lower_runs


def main(path, *kept):
    runs, limit = read_measurements(Path(path)), Energy().max_slowdown
    runs = runs.drop(columns=[name for name in counters_of(runs) if kept and name.split()[1] not in kept])
    top_mhz = runs.frequency_mhz.max()
    choices = {}
    for program, own in runs.groupby("program"):
        choices |= choose_frequencies(runs[runs.program != program], own[own.frequency_mhz == top_mhz], limit)
    measured, families = lower_runs(runs, top_mhz), len(choices)
    chosen = measured[measured.frequency_mhz == measured.family.map(lambda family: choices[family].frequency_mhz)]
    oracle = measured[measured.slowdown <= limit].groupby("family").saving.max().clip(lower=0).sum()
    slowed = chosen[chosen.slowdown > limit]
    print(f"{families} families of {runs.program.nunique()} programs; {len(chosen)} got a lower frequency")
    print(f"mean saving {chosen.saving.sum() / families:.1%}, against the oracle's {oracle / families:.1%}")
    if oracle:
        within = chosen.saving.sum() - slowed.saving.sum()
        print(f"share of the oracle's {chosen.saving.sum() / oracle:.0%}, or {within / oracle:.0%} without the slowed")
    print(f"slowed past {limit:.0%}: {len(slowed)} ({len(slowed) / families:.1%}), by", *slowed.slowdown.round(3))

    predicted = held_out_predictions(measured, top_mhz, counters_of(runs))
    clock = predicted.frequency_mhz / top_mhz
    errors = {
        "instruction rate": predicted.expected_rate / predicted.rate,
        "rate as the clock": clock / predicted.rate,
        "power": predicted.expected_power / predicted.power,
        "power as the clock": clock / predicted.power,
    }
    errors = (pd.DataFrame(errors) - 1).abs()
    table = errors.groupby(predicted.frequency_mhz).mean()
    table.loc["all"] = errors.mean()
    print("mean relative errors:", table.to_string(float_format="{:.1%}".format), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
