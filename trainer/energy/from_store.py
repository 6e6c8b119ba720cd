"""Chooses frequencies from the store's runs. Each partition learns alone, because its CPUs may differ."""

from collections import Counter

import msgspec
import pandas as pd
import sqlalchemy as sa

from feature_store.db.clusters import read_limits, write_state
from feature_store.db.schema import runs
from feature_store.db.store import Store
from feature_store.slurm.limits import SiteLimits
from feature_store.units import DAY, MINUTE
from trainer.energy.choice import choose_frequencies
from trainer.energy.plans import FrequencyPlan, Plans

HISTORY_S = 90 * DAY
# A shorter run is mostly its launch, and holds few readings of power.
SHORTEST_RUN_S = MINUTE
_COLUMNS = "partition family frequency_mhz nodes cpus elapsed_s cpu_time_s energy_j instructions cycles".split()


def learn_frequencies(store: Store, cluster: str, max_slowdown: float, now: float) -> dict[str, str]:
    """Replaces the stored plans. Returns what came of it, for each partition that has measured runs."""
    with store.transaction() as connection:
        measured = _measured_runs(connection, cluster, now - HISTORY_S)
    plans: Plans = {}
    outcomes = {}
    for name, own in measured.groupby("partition"):
        plans[str(name)], outcomes[str(name)] = _plans(own, max_slowdown)
    with store.transaction() as connection:
        write_state(connection, cluster, frequency_plans=msgspec.json.encode(plans).decode())
    return outcomes


def _measured_runs(connection: sa.Connection, cluster: str, since: float) -> pd.DataFrame:
    """Energy is measured by the node, so only a run with whole nodes has its own. The agent's leaves out GPUs."""
    run, stored = runs.c, read_limits(connection, cluster)
    partitions = msgspec.json.decode(stored, type=SiteLimits).partitions if stored else {}
    sizes = {name: {kind.cpus for kind in each.nodes} for name, each in partitions.items()}
    node_cpus = {name: min(counts) for name, counts in sizes.items() if len(counts) == 1}
    query = sa.select(*run[tuple(_COLUMNS)]).where(
        *(run.cluster == cluster, run.end_time >= since, run.state == "COMPLETED", run.elapsed_s >= SHORTEST_RUN_S),
        *(run.energy_j > 0, run.instructions > 0, run.cycles > 0, run.cpu_time_s > 0),
        *(run.gpus == 0, run.frequency_mhz.is_distinct_from(0)),
    )
    found = pd.DataFrame(connection.execute(query).all(), columns=_COLUMNS).astype({"frequency_mhz": float})
    return found[found.cpus == found.nodes * found.partition.map(node_cpus)]


def _plans(measured: pd.DataFrame, max_slowdown: float) -> tuple[dict[int, FrequencyPlan], str]:
    at_top = measured[measured.frequency_mhz.isna()]
    if at_top.empty:
        return {}, "no measured run had the nodes' usual frequency"
    # What the CPUs really run at when nobody asks, which with turbo is above any frequency that can be set.
    top_mhz = max(100, int(round((at_top.cycles / at_top.cpu_time_s).median() / 1e6, -2)))
    usable = measured[~(measured.frequency_mhz >= top_mhz)]
    # A family's runs differ in size, so time and energy are for one instruction on one node.
    frame = pd.DataFrame(
        {
            "family": usable.family.astype(str),
            "program": usable.family,
            "frequency_mhz": usable.frequency_mhz.fillna(top_mhz).astype(int),
            "seconds": usable.elapsed_s * usable.nodes / usable.instructions,
            "joules": usable.energy_j / usable.instructions,
            "cpu_busy": usable.cycles / (usable.elapsed_s * usable.cpus * top_mhz * 1e6),
            "cycles_per_instruction": usable.cycles / usable.instructions,
        }
    )
    choices = choose_frequencies(frame, frame, max_slowdown)
    plans = {
        int(family): FrequencyPlan(
            frequency_mhz=choice.frequency_mhz,
            top_mhz=top_mhz,
            expected_saving=choice.expected_saving,
            expected_slowdown=choice.expected_slowdown,
            max_slowdown=max_slowdown,
        )
        for family, choice in choices.items()
        if choice.frequency_mhz < top_mhz
    }
    ((doubt, _),) = Counter(choice.doubt for choice in choices.values()).most_common(1)
    outcome = f"{len(plans):,} of {len(choices):,} families save energy below {top_mhz} MHz"
    return plans, outcome + (f", because {doubt}" if doubt and not plans else "")
