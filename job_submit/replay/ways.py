"""The three ways to lower a request, and what each would free if the site gave it what it needs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from msgspec import Struct
from numpy.typing import NDArray
from pyarrow.compute import field

from feature_store.readers.parquet import PackedRuns
from feature_store.records import Run
from feature_store.units import HOUR
from job_submit.config.loading import Config, parse_config
from job_submit.config.rules import overlaid
from job_submit.replay.playback import replay
from job_submit.replay.scores import PackedJobs, is_harm_known, job_table, share
from job_submit.replay.workers import ALONE, Workers

TIME, LOAN, HARD_CAP = "time", "loan", "hard_memory_cap"
NEEDS = {
    TIME: "time_min_as_soft_limit in Slurm, or the guardian",
    LOAN: "the node package, with memory.lend left true",
    HARD_CAP: "--requeue on the job, or assume_rerunnable = true",
}
WITH_LOANS = {"memory": {"lend": True}}
WITH_HARD_CAPS = {"assume_rerunnable": True, "memory": {"lend": False}}
_SWITCHED_ON = {"memory": {"cap": True}, "time": {"cap": True}}


class Gain(NamedTuple):
    # Of what the requests waste, and of the jobs.
    share_freed: float
    share_killed: float
    share_paused: float = 0


class Bookings(NamedTuple):
    """Each has a value for every job. Raises are no part of it, nor is a lower limit whose harm is unknown."""

    mib: NDArray[np.float64]
    lent: NDArray[np.bool_]
    rerun: NDArray[np.bool_]


class Gains(NamedTuple):
    # By way. None is unknown.
    by_way: dict[str, Gain | None]
    # The number of jobs whose stored forecasts gave an estimate. None in a replay.
    estimated_from: int | None = None
    # By each way that lowers memory, in a replay.
    bookings: Mapping[str, Bookings] = {}


class Way(Struct, frozen=True, kw_only=True):
    """Time frees core-hours in the scheduler's plans, and the other two free GiB-hours. None is unknown."""

    frees: float | None
    unit: str
    share_freed: float | None
    share_killed: float | None
    share_paused: float | None
    # The jobs that the present settings lower in this way.
    jobs_now: int
    needs: str
    estimated_from: int | None


def replay_with_gains(runs: Sequence[Run], config: Config, workers: Workers = ALONE) -> tuple[PackedJobs, Gains]:
    """The configuration's own results, and what each way would gain."""
    configs = [config]

    def position(change: dict[str, Any]) -> int:
        changed = parse_config(overlaid(overlaid(config.values, _SWITCHED_ON), change), config.path)
        if changed.policy_version == config.policy_version:
            return 0
        configs.append(changed)
        return len(configs) - 1

    runs = PackedRuns.of(runs)
    has_peaks = any(runs.where(field("peak_trusted") & (field("requested_memory_mib") > 0)))
    positions = {TIME: 0 if config.settings.time.cap else position({})}
    if has_peaks:
        # A job that a rule lends to would get no hard cap, and so hide what one would free.
        rules = [
            overlaid(rule, {"memory": {"lend": False}}) if rule.get("memory", {}).get("lend") else rule
            for rule in config.values.get("rule", [])
        ]
        positions |= {LOAN: position(WITH_LOANS), HARD_CAP: position(WITH_HARD_CAPS | {"rule": rules})}
    results = replay(runs, configs, workers)
    by_way, bookings = {}, {}
    for way, at in positions.items():
        by_way[way] = gain_of(way, jobs := job_table(results[at]))
        if way != TIME and by_way[way]:
            bookings[way] = bookings_of(jobs)
        # Millions of jobs take gigabytes.
        del jobs
    return results[0], Gains(by_way, bookings=bookings)


def bookings_of(jobs: pd.DataFrame) -> Bookings:
    lowered = jobs.memory_capped & ~jobs.harm_unknown
    return Bookings(
        mib=jobs.given_mib.where(lowered, jobs.requested_memory_mib).fillna(0).to_numpy(),
        lent=(lowered & jobs.lent).to_numpy(),
        rerun=(lowered & (jobs.killed | jobs.failed_twice)).to_numpy(),
    )


def gain_of(way: str, jobs: pd.DataFrame) -> Gain | None:
    """After the cost of kills. Raises are no part of it."""
    lowered, waste = _lowered(way, jobs), _waste(way, jobs)
    if way == TIME:
        freed = waste - (jobs.given_s - jobs.elapsed_s).clip(lower=0) * jobs.cpus / HOUR
        return Gain(share(freed[lowered].sum(), waste.sum()), 0.0) if waste.notna().any() else None
    if not (jobs.peak_trusted & jobs.measured).any() or not is_harm_known(jobs):
        return None
    freed, killed = (waste - jobs.waste)[lowered].sum(), jobs.killed[lowered].sum()
    judged = jobs.measured & ~jobs.harm_unknown
    paused = (jobs.paused_s > 0)[lowered & judged].sum()
    return Gain(share(freed, waste.sum()), share(killed, judged.sum()), share(paused, judged.sum()))


def ways_of(gains: Gains, jobs: pd.DataFrame) -> dict[str, Way]:
    """`jobs` have the limits that the present settings gave them."""
    ways = {}
    for way, needs in NEEDS.items():
        gain = gains.by_way.get(way)
        ways[way] = Way(
            frees=gain.share_freed * float(_waste(way, jobs).sum()) if gain else None,
            unit="core-hours" if way == TIME else "GiB-hours",
            share_freed=gain.share_freed if gain else None,
            share_killed=gain.share_killed if gain else None,
            share_paused=gain.share_paused if gain else None,
            jobs_now=int(_lowered(way, jobs).sum()),
            needs=needs,
            estimated_from=gains.estimated_from,
        )
    return ways


def _lowered(way: str, jobs: pd.DataFrame) -> "pd.Series[bool]":
    return {TIME: jobs.time_capped, LOAN: jobs.lent, HARD_CAP: jobs.memory_capped & ~jobs.lent}[way]


def _waste(way: str, jobs: pd.DataFrame) -> "pd.Series[float]":
    if way == TIME:
        return (jobs.time_limit_s - jobs.elapsed_s).clip(lower=0) * jobs.cpus / HOUR
    return jobs.waste_as_requested
