"""Jobs as a data frame, with what their limits wasted and cost. Replays and reports both work from it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from feature_store.records import FAILURE_STATES
from feature_store.units import HOUR

TEXT = "string[pyarrow]"
# Fields of Run. An unknown figure is NaN.
RUN_COLUMNS = {
    **dict.fromkeys(("user", "account", "name", "state", "partition", "node_list"), TEXT),
    **dict.fromkeys(("family", "submit_time", "start_time", "end_time", "elapsed_s"), "int64"),
    **dict.fromkeys(("nodes", "cpus", "requested_cpus", "gpus"), "int32"),
    **dict.fromkeys(("requested_memory_mib", "peak_memory_mib", "killed_at_mib", "time_limit_s"), "float64"),
    **dict.fromkeys(("cpu_time_s", "gpu_utilisation", "gpu_memory_mib"), "float64"),
    **dict.fromkeys(("peak_trusted", "timed_out"), "bool"),
}
# What was decided. `given_mib` and `given_s` are what the scheduler plans with.
LIMIT_COLUMNS = {
    "given_mib": "float64",
    "given_s": "float64",
    "lent": "bool",
    "paused_s": "int64",
    "killed": "bool",
    "reason": TEXT,
}
_CHUNK_ROWS = 20_000


def table_of(rows: Iterable[Sequence[Any]], more_columns: Mapping[str, str]) -> pd.DataFrame:
    return frame_of(rows, {**RUN_COLUMNS, **LIMIT_COLUMNS, **more_columns})


def frame_of(rows: Iterable[Sequence[Any]], types: Mapping[str, str]) -> pd.DataFrame:
    """Rows are taken a chunk at a time, since a million of them would not fit in memory as Python objects."""
    remaining = iter(rows)
    chunks: list[pd.DataFrame] = []
    while (chunk := list(islice(remaining, _CHUNK_ROWS))) or not chunks:
        chunks.append(pd.DataFrame(chunk, columns=list(types), dtype=object).astype(dict(types)))
    return pd.concat(chunks, ignore_index=True)


def with_outcomes(jobs: pd.DataFrame, untried: "pd.Series[bool] | bool") -> pd.DataFrame:
    """`untried` marks the jobs that did not really run under their limits, as in shadow mode or a replay."""
    asked, given = jobs.requested_memory_mib.fillna(0), jobs.given_mib.fillna(0)
    peak, out_of_memory = jobs.peak_memory_mib.fillna(0), jobs.killed_at_mib.notna()
    jobs["failed"] = out_of_memory | jobs.timed_out | jobs.pop("state").isin(FAILURE_STATES)
    jobs["measured"] = (asked > 0) & ((peak > 0) | out_of_memory)
    jobs["memory_capped"], jobs["memory_raised"] = given < asked, given > asked
    jobs["outgrew_cap"] = jobs.memory_capped & (out_of_memory | (peak > given))
    jobs["killed"] = jobs.killed.mask(~jobs.lent & untried, jobs.outgrew_cap)
    jobs["failed_twice"] = jobs.memory_capped & untried & jobs.failed & ~(jobs.lent | jobs.killed)
    # A reading that cannot be trusted is only a lower bound.
    jobs["harm_unknown"] = jobs.memory_capped & untried & ~(jobs.peak_trusted | out_of_memory | jobs.killed)
    jobs["time_capped"] = jobs.given_s.fillna(0) < jobs.time_limit_s
    jobs["extended"] = jobs.time_capped & (jobs.elapsed_s > jobs.given_s.fillna(0))
    jobs["core_hours"] = jobs.elapsed_s / HOUR * jobs.cpus
    jobs["core_hours_paused"] = jobs.paused_s / HOUR * jobs.cpus
    jobs["core_hours_lost"] = jobs.core_hours * jobs.killed + jobs.core_hours_paused

    # Waste is in GiB-hours, and unknown for a job that was not measured.
    need = jobs.killed_at_mib.where(jobs.killed_at_mib > 0, peak)
    gib_hours_per_mib = (jobs.elapsed_s / HOUR * jobs.nodes / 1024).where(jobs.measured)
    unused = (asked - need).clip(lower=0)
    jobs["waste_as_requested"] = unused * gib_hours_per_mib
    # A killed run is lost whole, and the job runs again as asked. Of the jobs that needed more than their limit and
    # lived, a borrower wastes nothing, and a raise that fell short is wasted.
    wasted = np.select([jobs.killed, need <= given], [given + unused, given - need], (given - asked).clip(lower=0))
    jobs["waste"] = (wasted * gib_hours_per_mib).mask(jobs.harm_unknown, jobs.waste_as_requested)
    return jobs
