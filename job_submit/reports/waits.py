"""How much slurmfit changed the time that jobs wait, and how sure that figure is."""

from math import hypot, sqrt
from statistics import stdev

import pandas as pd
from msgspec import Struct

from feature_store.units import MINUTE
from job_submit.replay.simulator import PERIODS, QueueScore

# Of submissions on each side, and of jobs in each period of a simulation.
FEWEST = 30
# Student's t for 95%, with FEWEST submissions and with the simulator's ten periods.
T_SUBMISSIONS, _T_PERIODS = 2.05, 2.26


class Waits(Struct, frozen=True, kw_only=True):
    """The figures are None if there are too few jobs."""

    # Submissions, or in a replay jobs.
    changed: int
    control: int
    # Of all jobs. In a replay it is simulated.
    mean_min: float | None
    control_min: float | None = None
    # Below 0 where slurmfit shortened waits. The 95% interval is the change, plus or minus the margin.
    change_min: float | None = None
    margin_min: float | None = None
    # Of the simulated cluster.
    size_guessed: bool = False


def against_control_group(jobs: pd.DataFrame) -> Waits:
    # The time until the last run starts includes what a kill cost.
    waits_min = (jobs.last_start_time - jobs.submit_time).clip(lower=0) / MINUTE
    # The control group has no jobs that were sized late and no large arrays. Both wait long, and would skew the figure.
    compared = (jobs.changed & ~(jobs.sized_late | jobs.in_large_array), jobs.in_control_group & ~jobs.in_large_array)
    # An array's tasks are drawn together and wait together, so they count as one.
    changed, control = (waits_min[among].groupby(jobs.decided_at[among]).mean() for among in compared)
    if min(len(changed), len(control)) < FEWEST:
        return Waits(changed=len(changed), control=len(control), mean_min=float(waits_min.mean()))
    return Waits(
        mean_min=float(waits_min.mean()),
        changed=len(changed),
        control=len(control),
        control_min=float(control.mean()),
        change_min=float(changed.mean() - control.mean()),
        margin_min=T_SUBMISSIONS * hypot(*(side.std() / sqrt(len(side)) for side in (changed, control))),
    )


def in_simulation(ours: QueueScore | None, as_requested: QueueScore | None, jobs: int) -> Waits:
    """Neighbours in a queue wait alike, so the margin comes from how the change varies between long periods."""
    if not (ours and as_requested) or jobs < FEWEST * PERIODS:
        return Waits(changed=jobs, control=jobs, mean_min=ours.mean_wait_min if ours else None)
    periods = zip(ours.mean_wait_min_by_period, as_requested.mean_wait_min_by_period, strict=True)
    return Waits(
        changed=jobs,
        control=jobs,
        mean_min=ours.mean_wait_min,
        control_min=as_requested.mean_wait_min,
        change_min=ours.mean_wait_min - as_requested.mean_wait_min,
        margin_min=_T_PERIODS * stdev(after - before for after, before in periods) / sqrt(PERIODS),
    )
