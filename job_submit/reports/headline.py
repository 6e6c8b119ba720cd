"""The three figures with which a report opens: work gained, waits and harm."""

from typing import Literal, NamedTuple

import pandas as pd
from msgspec import Struct

from feature_store.units import format_mib, format_time
from job_submit.config.settings import Settings
from job_submit.replay.scores import share
from job_submit.reports.trial import FEWEST_PAIRS
from job_submit.reports.waits import Waits
from job_submit.reports.work_done import WorkDone


class Headline(Struct, frozen=True, kw_only=True):
    """The figures for memory are None if no job was measured."""

    basis: Literal["enforce", "shadow", "replay"]
    # The jobs since slurmfit was switched on, which every share is of, and their first and last day.
    jobs: int
    days: tuple[str, str]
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
    # To reruns and pauses.
    share_of_core_hours_lost: float = 0

    @property
    def covers(self) -> str:
        return f"{self.jobs:,} jobs, {' to '.join(dict.fromkeys(self.days))}"


def headline_of(
    jobs: pd.DataFrame, waits: Waits, node_mib: float | None, replayed: bool, earlier_gib_hours: float
) -> Headline:
    """Once any job was enforced, only what really happened counts. A node is by default the largest request.

    `earlier_gib_hours` is what shadow mode would have freed before these jobs.
    """
    in_shadow = bool(jobs.in_shadow.any() and not jobs.changed.any())
    counted, saved = ~jobs.in_shadow | in_shadow, jobs.waste_as_requested - jobs.waste
    freed, unused = float(saved[counted].sum()), float(jobs.waste_as_requested.sum())
    measured, reruns = jobs.measured.any(), int(jobs.rerun[counted].sum())
    node_mib = node_mib or float(jobs.requested_memory_mib.max())
    node_day = node_mib / 1024 * 24
    return Headline(
        basis="replay" if replayed else "shadow" if in_shadow else "enforce",
        jobs=len(jobs),
        days=(format_time(jobs.submit_time.min())[:10], format_time(jobs.end_time.max())[:10]),
        gib_hours_freed=freed if measured else None,
        node_days_freed=freed / node_day if measured else None,
        waste_cut=share(freed, unused) if measured else None,
        waits=waits,
        jobs_rerun=reruns,
        share_rerun=share(reruns, len(jobs)),
        gib_hours_left=unused - freed if measured else None,
        node_days_left=(unused - freed) / node_day if measured else None,
        node_mib=node_mib if measured else None,
        gib_hours_in_shadow=float(saved[~counted].sum()) + earlier_gib_hours,
        jobs_lowered=int(jobs.memory_capped[counted].sum()),
        jobs_failed_twice=int(jobs.failed_twice[counted].sum()),
        jobs_unknown=int((jobs.harm_unknown & ~jobs.lent)[counted].sum()),
        jobs_paused=int((jobs.paused_s > 0)[counted].sum()),
        share_of_core_hours_lost=share(jobs.core_hours_lost[counted].sum(), jobs.core_hours.sum()),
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


def figures(headline: Headline, work: WorkDone | None, settings: Settings) -> list[Figure]:
    """Only a report on a whole cluster knows the work that was done."""
    gain = _work_gained(work) if work and headline.basis == "enforce" else memory_freed(headline)
    return [gain, _waits(headline, work), _harm(headline, settings)]


def _work_gained(work: WorkDone) -> Figure:
    def worth(money: float | None) -> str:
        return "" if money is None else f", worth {amount(money)} {work.currency}".rstrip()

    if work.gained is None:
        return Figure("Work gained", "unknown", "No run names its nodes. Ingest the history again, with NodeList.")
    more = share(work.gained, (work.whole["busy"] or 0) - (work.whole["extra"] or 0))
    detail = f"That is {more:.1%} more work{worth(work.money)}. It ran in freed memory, where it would not have fitted."
    detail += f" Pauses and reruns cost {amount(work.lost)} core-hours, which are deducted." * (work.lost > 0)
    detail += " That rests on guessed node sizes." * (work.nodes_guessed > 0)
    if work.backfilled:
        detail += (
            f" About {amount(work.backfilled)} core-hours{worth(work.backfilled_money)} started early, "
            "in gaps too short for their jobs' own time limits."
        )
    return Figure("Work gained", f"{amount(work.gained)} core-hours", detail)


def memory_freed(headline: Headline) -> Figure:
    real = headline.basis == "enforce"
    label = "Memory freed" if real else "Memory that would be freed"
    if headline.waste_cut is None:
        return Figure(label, "unknown", "No job has both a memory request and a measured peak.")
    detail = (
        f"That is {amount(headline.node_days_freed)} node-days at {format_mib(headline.node_mib)} a node, "
        f"and {headline.waste_cut:.0%} of what requests wasted."
    )
    if not headline.jobs_lowered:
        detail = f"{'No job had' if real else 'With these settings, no job would have'} a loan or a hard memory cap."
        detail += " This is the cost of raises." * ((headline.gib_hours_freed or 0) < 0)
    if headline.gib_hours_in_shadow:
        detail += f" Jobs in shadow mode would have added {amount(headline.gib_hours_in_shadow)} GiB-hours."
    return Figure(label, f"{amount(headline.gib_hours_freed)} GiB-hours", detail)


def _waits(headline: Headline, work: WorkDone | None) -> Figure:
    waits, trial = headline.waits, work and work.trial
    if trial and (effect := trial.effects.get("wait_min")) and effect.interval:
        before, change, (low, high) = effect.left_alone, effect.enforced - effect.left_alone, effect.interval
        against = "in the periods that the trial left alone"
    elif waits.control_min is not None and waits.change_min is not None and waits.margin_min is not None:
        before, change = waits.control_min, waits.change_min
        low, high = change - waits.margin_min, change + waits.margin_min
        simulated = "as requested, in a simulated queue" + " on a cluster of guessed size" * waits.size_guessed
        against = simulated if headline.basis == "replay" else "in the control group"
    else:
        why = {
            "enforce": f"The trial needs {FEWEST_PAIRS} pairs of periods to tell whether slurmfit changed that."
            if trial
            else "Only a trial can tell how much slurmfit changed that for the whole queue.",
            "shadow": "Shadow mode changes no job. slurmfit replay simulates how waits would change.",
            "replay": "These jobs are too few to tell how slurmfit would change that.",
        }
        return Figure("Waits", f"{amount(waits.mean_min)} min on average", why[headline.basis])
    detail = (
        f"Jobs waited {amount(before + change)} min on average, and {amount(before)} min {against}. "
        f"At 95% confidence, the change is between {amount(low)} and {amount(high)} min."
    )
    verdict = f"{amount(abs(change))} min {'longer' if change > 0 else 'shorter'}"
    return Figure("Waits", "no clear change" if low <= 0 <= high else verdict, detail)


def _jobs(count: int) -> str:
    return f"{count:,} job{'s' * (count != 1)}"


def _harm(headline: Headline, settings: Settings) -> Figure:
    budget, real = settings.memory, headline.basis == "enforce"
    detail = (
        f"That is {headline.share_rerun:.2%} of jobs, against a budget of {budget.max_killed:.2%}. "
        f"Loans {'paused' if real else 'would pause'} {_jobs(headline.jobs_paused)}. Pauses and reruns "
        f"{'took' if real else 'would take'} {headline.share_of_core_hours_lost:.2%} of core-hours, "
        f"against a budget of {budget.max_core_hours_lost:.2%}."
    )
    if headline.jobs_failed_twice:
        detail += (
            f" Another {headline.jobs_failed_twice:,} {'failed' if real else 'would fail'} with a cap and without."
        )
    if headline.jobs_unknown:
        detail += f" The harm is unknown for {headline.jobs_unknown:,}, which have no trustworthy peak."
    jobs = f"{'at least ' * bool(headline.jobs_unknown)}{_jobs(headline.jobs_rerun)}"
    return Figure("Harm" if real else "Harm that would be done", f"{jobs} rerun", detail)
