"""The four figures with which a report opens, and the words for them."""

from typing import Literal, NamedTuple

import pandas as pd
from msgspec import Struct

from feature_store.units import format_mib
from job_submit.replay.scores import share
from job_submit.reports.waits import FEWEST, Waits


class Headline(Struct, frozen=True, kw_only=True):
    """The figures for memory are None if no job was measured."""

    basis: Literal["enforce", "shadow", "replay"]
    gib_hours_freed: float | None
    node_days_freed: float | None
    waste_cut: float | None
    waits: Waits
    jobs_rerun: int
    share_rerun: float
    gib_hours_left: float | None
    node_days_left: float | None
    node_mib: float | None
    # Where some jobs were enforced and others not: what the others would have added to `gib_hours_freed`.
    gib_hours_in_shadow: float
    # Jobs that may also have been rerun: their lower limit was never tried, and they have no trusted peak.
    jobs_unknown: int = 0
    # Jobs that a hard cap reran as well, but that failed for reasons of their own.
    jobs_failed_twice: int = 0
    # Jobs with a loan or a hard memory cap.
    jobs_lowered: int = 0
    # Jobs with a loan that waited for room on a full node.
    jobs_paused: int = 0
    core_hours_paused: float = 0


def headline_of(jobs: pd.DataFrame, waits: Waits, node_mib: float | None, replayed: bool) -> Headline:
    """Once any job was enforced, only what really happened counts. A node is by default the largest request."""
    in_shadow = bool(jobs.in_shadow.any() and not jobs.changed.any())
    counted, saved = ~jobs.in_shadow | in_shadow, jobs.waste_as_requested - jobs.waste
    freed, unused = float(saved[counted].sum()), float(jobs.waste_as_requested.sum())
    measured, reruns = jobs.measured.any(), int(jobs.rerun[counted].sum())
    node_mib = node_mib or float(jobs.requested_memory_mib.max())
    node_day = node_mib / 1024 * 24
    return Headline(
        basis="replay" if replayed else "shadow" if in_shadow else "enforce",
        gib_hours_freed=freed if measured else None,
        node_days_freed=freed / node_day if measured else None,
        waste_cut=share(freed, unused) if measured else None,
        waits=waits,
        jobs_rerun=reruns,
        share_rerun=share(reruns, len(jobs)),
        gib_hours_left=unused - freed if measured else None,
        node_days_left=(unused - freed) / node_day if measured else None,
        node_mib=node_mib if measured else None,
        gib_hours_in_shadow=float(saved[~counted].sum()),
        jobs_lowered=int(jobs.memory_capped[counted].sum()),
        jobs_failed_twice=int(jobs.failed_twice[counted].sum()),
        jobs_unknown=int((jobs.harm_unknown & ~jobs.lent)[counted].sum()),
        jobs_paused=int((jobs.paused_s > 0)[counted].sum()),
        core_hours_paused=float(jobs.core_hours_paused[counted].sum()),
    )


class Figure(NamedTuple):
    label: str
    value: str
    detail: str


def amount(value: float | None) -> str:
    """A small site's figures must not all read as 0."""
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if abs(value) >= 10 else f"{round(value, 4) + 0:.2g}"


def figures(headline: Headline) -> list[Figure]:
    real = headline.basis == "enforce"
    freed, rerun, left = (
        f"{what} {'' if real else 'that would be '}{done}"
        for what, done in (("Memory", "freed"), ("Jobs", "rerun"), ("Waste", "left"))
    )
    of_reruns = f"That is {headline.share_rerun:.2%} of all jobs."
    if headline.jobs_failed_twice:
        failed = "failed" if real else "would fail"
        of_reruns += f" Another {headline.jobs_failed_twice:,} {failed} twice, with a hard cap and then without."
    if headline.jobs_unknown:
        of_reruns += f" It is unknown for {headline.jobs_unknown:,} more, which have no trustworthy peak."
    if headline.jobs_paused:
        of_reruns += (
            f" Loans {'paused' if real else 'would pause'} {headline.jobs_paused:,}, "
            f"at a cost of {amount(headline.core_hours_paused)} core-hours."
        )
    reruns = Figure(rerun, f"{'at least ' * bool(headline.jobs_unknown)}{headline.jobs_rerun:,}", of_reruns)
    if headline.waste_cut is None:
        why = "No job has both a memory request and a measured peak."
        return [Figure(freed, "unknown", why), _waits(headline), reruns, Figure(left, "unknown", why)]
    of_freed = (
        f"That is {amount(headline.node_days_freed)} node-days at {format_mib(headline.node_mib)} a node, "
        f"and {headline.waste_cut:.0%} of what requests wasted."
    )
    if not headline.jobs_lowered:
        of_freed = f"{'No job had' if real else 'With these settings, no job would have'} a loan or a hard memory cap."
        if (headline.gib_hours_freed or 0) < 0:
            of_freed += " This is the cost of raises."
    if headline.gib_hours_in_shadow:
        of_freed += f" Jobs in shadow mode would have added {amount(headline.gib_hours_in_shadow)} GiB-hours."
    of_left = f"That is {amount(headline.node_days_left)} node-days of memory booked and not used."
    return [
        Figure(freed, f"{amount(headline.gib_hours_freed)} GiB-hours", of_freed),
        _waits(headline),
        reruns,
        Figure(left, f"{amount(headline.gib_hours_left)} GiB-hours", of_left),
    ]


def _waits(headline: Headline) -> Figure:
    waits, simulated = headline.waits, headline.basis == "replay"
    label = "Waits in a simulated queue" if simulated else "Waits against the control group"
    if headline.basis == "shadow":
        why = "Shadow mode changes no job. slurmfit replay simulates how waits would change."
        return Figure(label, "unknown", why)
    if waits.change_min is None or waits.margin_min is None:
        counts = f"{waits.changed:,} submissions were changed and {waits.control:,} were in the control group"
        why = f"Only {waits.changed:,} were simulated." if simulated else f"{counts}; each side needs {FEWEST}."
        return Figure(label, "too few jobs to tell", why)
    detail = (
        f"The change is {'+' * (waits.change_min > 0)}{amount(waits.change_min)} min, give or take "
        f"{amount(waits.margin_min)} at 95% confidence, from a mean wait of {amount(waits.control_min)} min."
    )
    if abs(waits.change_min) <= waits.margin_min:
        return Figure(label, "no clear change", detail)
    return Figure(
        label, f"{amount(abs(waits.change_min))} min {'longer' if waits.change_min > 0 else 'shorter'}", detail
    )
