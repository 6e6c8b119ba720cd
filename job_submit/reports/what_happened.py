"""The sentences with which `explain` opens: what was changed, what followed, and what that cost."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from typing import Any

import sqlalchemy as sa

from feature_store.journal.records import EventKind
from feature_store.records import Run
from feature_store.resource import TIME
from feature_store.units import HOUR, MINUTE, format_mib, format_seconds
from job_submit.policy.reasons import Reason
from job_submit.reports.stories import Explanation

Events = Sequence[sa.Row[Any]]
# In the events that an earlier release stored.
_EVICTED = "evicted from a full node"


def what_happened(
    story: Explanation, events: Events, runs: Sequence[Run], is_array: bool, killed: Set[str]
) -> list[str]:
    """`runs` are the first few, oldest first. `killed` has the ids of all that count as killed by a cap."""
    harm = list(_harm(events, runs, is_array, killed))
    return [*_changes(story), *harm, *_ending(story, events, runs, is_array, bool(harm))]


def array_outcome(last_states: Counter[str], tasks: int) -> tuple[str | None, str]:
    """An array has an outcome once all of its tasks have, and is COMPLETED only if all of them are."""
    ended = Counter({state: count for state, count in last_states.most_common() if state != "REQUEUED"})
    tasks = max(tasks, last_states.total())
    states = ", ".join(f"{count:,} {state}" for state, count in ended.items())
    if left := tasks - ended.total():
        words = f"Of its {tasks:,} tasks, {left:,} have no ending on record: they wait, run, or never started."
        return None, words + f" The others ended: {states}." * bool(ended)
    return next((state for state in ended if state != "COMPLETED"), "COMPLETED"), f"Its tasks ended: {states}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def _memory_change(story: Explanation) -> str | None:
    asked, given = story.memory.asked, story.memory.given
    if not given or given == asked:
        return None
    request = format_mib(asked or None) or "a whole node"
    if story.lent:
        return f"booked {format_mib(given)} for it and lent it the rest of its {request}"
    if asked and given > asked:
        return f"raised its memory from {request} to {format_mib(given)}"
    return f"capped its memory from {request} to {format_mib(given)}"


def _time_change(story: Explanation) -> str | None:
    asked, given = story.time_limit.asked, story.time_limit.given
    if story.planned_time_s:
        return f"planned it for {format_seconds(story.planned_time_s)} within its own limit of {format_seconds(asked)}"
    if not (asked and given) or given == asked:
        return None
    return f"{'raised' if given > asked else 'capped'} its time from {format_seconds(asked)} to {format_seconds(given)}"


def _changes(story: Explanation) -> Iterator[str]:
    job = f"Job {story.job_id}" if story.job_id else "This job"
    energy = story.energy
    slowed = f"lowered its CPU frequency to {energy.frequency_mhz} MHz" if energy and energy.frequency_mhz else None
    is_apart = energy and energy.mode != story.mode
    changes = ", and ".join(filter(None, (_memory_change(story), _time_change(story), None if is_apart else slowed)))
    if changes and story.mode == "shadow":
        yield f"{job} was left as asked, in shadow mode. slurmfit would have {changes}."
    elif changes:
        yield f"{job} was changed: slurmfit {changes}."
    else:
        reasons = dict.fromkeys(part.because or part.reason for part in (story.memory, story.time_limit))
        yield f"{job} was {'submitted' if story.late else 'left'} as asked, because {', and '.join(reasons)}."
    if slowed and is_apart:
        yield f"The energy mode is shadow. slurmfit would have {slowed}."
    if late := story.late:
        sizes = " to ".join(dict.fromkeys(map(format_mib, (min(late.sizes_mib), max(late.sizes_mib)))))
        tasks = _count(late.tasks, "waiting task")
        if late.memory.reason == Reason.LENT:
            yield f"Later, slurmfit booked {sizes} for {tasks} and lent the rest."
        else:
            yield f"Later, slurmfit capped the memory of {tasks} at {sizes}."


def _cost(events: Events) -> str:
    core_s = sum(event.core_seconds for event in events)
    if core_s >= HOUR:
        return f"{core_s / HOUR:,.1f} core-hours"
    return _count(round(core_s / MINUTE), "core-minute") if core_s >= MINUTE else _count(core_s, "core-second")


def _how_stopped(events: Events) -> str:
    def cause(detail: str) -> str:
        if f"{TIME} cap" in detail:
            return "stopped by the time cap"
        return _EVICTED if _EVICTED in detail else "killed by the memory cap"

    return " or ".join(sorted({cause(event.detail) for event in events}))


def _harm(events: Events, runs: Sequence[Run], is_array: bool, killed: Set[str]) -> Iterator[str]:
    kinds = (EventKind.RESCUED, EventKind.KILLED, EventKind.RERUN)
    rescued, lost, failed = ([each for each in events if each.kind == kind] for kind in kinds)
    after = f" after {format_seconds(runs[0].elapsed_s)}" if runs and not is_array else ""

    def victims(harmed: Events) -> str:
        return f"{_count(len(harmed), 'task')} {'was' if len(harmed) == 1 else 'were'}" if is_array else "It was"

    if rescued:
        stopped = f"{victims(rescued)} {_how_stopped(rescued)}{after}"
        yield f"{stopped} and rerun with the original request, which cost {_cost(rescued)}."
    if lost:
        stopped = f"{victims(lost)} {_how_stopped(lost)}{after}"
        yield f"{stopped} and not rerun, which cost {_cost(lost)}: {lost[-1].detail.rpartition('; ')[2]}."
    if failed:
        stopped = f"{victims(failed)} rerun with the original request, having failed under the memory cap{after}"
        yield f"{stopped}, which cost {_cost(failed)}."
        blamed = len(killed & {event.job_id for event in failed})
        if is_array:
            yield f"That counts as a kill where the rerun has completed, which it has for {_count(blamed, 'task')}."
        else:
            yield (
                "That counts as a kill by the cap." if blamed else "That counts as a kill only if the rerun completes."
            )
    if killed and not (rescued or lost or failed):
        yield "It ran out of memory with less than its request booked, and no rescue is on record."


def _ending(story: Explanation, events: Events, runs: Sequence[Run], is_array: bool, harmed: bool) -> Iterator[str]:
    if not harmed:
        for kind, words in (
            (EventKind.EXTENDED, "had the time limit extended"),
            (EventKind.RESTORED, "got the request back"),
        ):
            if job_ids := {event.job_id for event in events if event.kind == kind}:
                yield f"{_count(len(job_ids), 'task') if is_array else 'It'} {words}."
    if story.paused_s:
        paused = f"{'Its tasks were' if is_array else 'It was'} paused for {format_seconds(story.paused_s)}"
        yield f"{paused}{' in all' * is_array}, which did not count against the time limit."
    if is_array or not runs:
        return
    if not story.reruns or len(runs) > 1:
        last = story.runs[-1]
        used = f", and used {format_mib(last.peak_memory_mib)}" if last.peak_memory_mib else ""
        run = "The rerun" if story.reruns else "It"
        yield f"{run} ended {last.state} after {format_seconds(last.elapsed_s)}{used}."
