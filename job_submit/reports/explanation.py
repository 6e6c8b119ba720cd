"""Why one job was or was not changed, and what became of it."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import nan
from typing import Any

import msgspec
import sqlalchemy as sa

from feature_store.db.clusters import local_cluster
from feature_store.db.decided_runs import KILLED_BY_CAP
from feature_store.db.decision_queries import PAUSED_S, events_of, find_decision, late_decisions, policy_history
from feature_store.db.run_table import latest_runs, read_runs
from feature_store.db.schema import runs
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from feature_store.journal.records import RERUN_EVENTS, EventKind
from feature_store.records import Run
from feature_store.resource import MEMORY, TIME, Resource
from feature_store.units import format_mib, format_seconds, format_time
from job_submit.policy.reasons import Reason
from job_submit.reports.stories import Explanation as Explanation
from job_submit.reports.stories import FrequencyStory, LateSizes, ResourceStory, RunStory
from job_submit.reports.what_happened import array_outcome, what_happened
from job_submit.server.evidence import unpack_bases, unpack_evidence
from trainer.features.size_model import Basis, Method
from trainer.model.curve import USUAL_USE
from trainer.model.model import Model
from trainer.training.registry import load_model

SIMILAR_RUNS, OWN_RUNS, DRIVERS = 5, 20, 3


def explain(connection: sa.Connection, cluster: str, reference: str, owner: str | None = None) -> Explanation:
    """With `owner`, another user's job is answered exactly like one that does not exist."""
    row = find_decision(connection, cluster, reference, owner)
    if row is None:
        raise SlurmfitError(
            f"no decision is on record for job {reference}{f' of {owner}' if owner else ''}. A job gets its record "
            "once the guardian or ingest has seen it, and has none if the hook got no answer. See `slurmfit log`."
        )
    task = [runs.c.job_id == reference] if "_" in reference else []
    own = list(read_runs(connection, runs.c.token == row.token, *task, limit=OWN_RUNS))
    events = [event for event in events_of(connection, row.token) if not task or event.job_id == reference]
    sized = [event for event in events if event.kind == EventKind.SIZED]
    late = late_decisions(connection, row)
    if task:
        # A task's size is from the last decision before Slurm took it.
        late = [each for each in late if sized and each.time <= sized[-1].time][-1:]
    earlier = (runs.c.cluster == cluster, runs.c.user == row.user, runs.c.end_time < (late[-1] if late else row).time)
    similar = latest_runs(connection, *earlier, runs.c.family == row.family, limit=SIMILAR_RUNS)
    peak_mib = max((run.peak_memory_mib for run in own if run.peak_memory_mib), default=None)
    stories = [
        _story(row.requested_memory_mib, row.memory_mib, peak_mib, row.memory_reason or row.reason),
        _story(
            row.requested_time_limit_s,
            row.planned_time_s or row.time_limit_s,
            max((run.elapsed_s for run in own), default=None),
            row.time_reason or row.reason,
        ),
    ]
    if row.evidence:
        model = _model_of(connection, row)
        for resource in (MEMORY, TIME):
            _add_forecast(stories[resource], resource, row.evidence, model)
    if own and own[0].cpus > own[0].requested_cpus:
        _count_added_cpus(stories[MEMORY], own[0])
    is_array = not task and (row.tasks > 1 or any("_" in run.job_id for run in own))
    # An array can have thousands of these, which the opening counts.
    listed = [event for event in events if not (is_array and event.kind == EventKind.SIZED)]
    failed = {event.job_id for event in events if event.kind == EventKind.RERUN}
    story = Explanation(
        job_id=reference if task else row.job_id,
        token=row.token,
        user=row.user,
        name=row.name,
        time=format_time(row.time),
        mode=row.mode,
        applied=bool(row.applied) or bool(late),
        reason=row.reason,
        outcome=row.outcome,
        model=row.model,
        policy=row.policy,
        rules=_rules(connection, row),
        memory=stories[MEMORY],
        time_limit=stories[TIME],
        similar=[_run_story(run) for run in similar or latest_runs(connection, *earlier, limit=SIMILAR_RUNS)],
        events=[f"{format_time(each.time)[:19]} job {each.job_id} {each.kind}: {each.detail}" for each in listed],
        runs=[_run_story(run, run.job_id in failed) for run in own],
        reruns=sum(event.kind in RERUN_EVENTS for event in events),
        paused_s=connection.scalar(sa.select(PAUSED_S).where(runs.c.token == row.token, *task)) or 0,
        lent=row.lent,
        planned_time_s=row.planned_time_s,
        late=_late_sizes(connection, late, len({event.job_id for event in sized}), peak_mib) if late else None,
        energy=_frequency_story(row) if row.energy_mode else None,
    )
    killed = sa.select(runs.c.job_id).where(runs.c.token == row.token, KILLED_BY_CAP, *task)
    story.summary = what_happened(story, events, own, is_array, set(connection.scalars(killed)))
    if is_array:
        ended = sa.select(runs.c.job_id, runs.c.state).where(runs.c.token == row.token).order_by(runs.c.end_time)
        last_states = {each.job_id: each.state for each in connection.execute(ended)}
        story.outcome, words = array_outcome(Counter(last_states.values()), row.tasks)
        story.summary.append(words)
    return story


def _model_of(connection: sa.Connection, row: sa.Row[Any]) -> Model | None:
    with suppress(SlurmfitError):
        return load_model(connection, row.cluster, row.model)
    return None


def _late_sizes(
    connection: sa.Connection, late: Sequence[sa.Row[Any]], tasks_sized: int, peak_mib: float | None
) -> LateSizes:
    latest = late[-1]
    memory = _story(latest.requested_memory_mib, latest.memory_mib, peak_mib, latest.memory_reason or latest.reason)
    if latest.evidence:
        _add_forecast(memory, MEMORY, latest.evidence, _model_of(connection, latest))
    return LateSizes(
        # A decision also counts the tasks that started before Slurm could change them.
        tasks=tasks_sized or sum(each.tasks for each in late),
        sizes_mib=[each.memory_mib for each in late],
        time=format_time(latest.time),
        memory=memory,
    )


def _story(asked: float | None, given: float | None, used: float | None, reason: str) -> ResourceStory:
    return ResourceStory(asked, given, used, reason, _words(reason))


def _words(reason: str) -> str:
    return next((each.words for each in Reason if each == reason), "")


def _frequency_story(row: sa.Row[Any]) -> FrequencyStory:
    return FrequencyStory(
        mode=row.energy_mode,
        reason=row.energy_reason,
        because=_words(row.energy_reason),
        frequency_mhz=row.frequency_mhz,
        expected_saving=row.expected_saving,
        expected_slowdown=row.expected_slowdown,
    )


def _count_added_cpus(memory: ResourceStory, run: Run) -> None:
    """The hook saw the CPUs that were asked, but a request per CPU grows with those that Slurm gave."""
    if memory.asked and memory.given and run.requested_memory_mib:
        memory.given = round(memory.given * run.requested_memory_mib / memory.asked)
        memory.asked = round(run.requested_memory_mib)


def _run_story(run: Run, only_failed: bool = False) -> RunStory:
    """A run that only failed under its cap may count as a kill, but Slurm did not find it out of memory."""
    state = "OUT_OF_MEMORY" if run.out_of_memory and not (only_failed and run.killed_by_cap) else run.state
    return RunStory(
        job_id=run.job_id,
        name=run.name,
        end_time=format_time(run.end_time),
        state=state,
        peak_memory_mib=run.peak_memory_mib,
        elapsed_s=run.elapsed_s,
        peak_source=run.peak_source,
        frequency_mhz=run.frequency_mhz or None,
    )


def _add_forecast(story: ResourceStory, resource: Resource, packed: bytes, model: Model | None) -> None:
    curves, inputs = unpack_evidence(packed)
    curve, row = curves[resource], inputs[resource]
    if not curve or not story.asked or not story.given:
        return
    if bases := unpack_bases(packed):
        story.method, story.method_runs = bases[resource]
    share, usual = story.given / story.asked, nan
    if model and resource in model.classifiers:
        usual = float(model.features.value(row, USUAL_USE))
        strongest = sorted(model.contributions(row, resource, share).items(), key=lambda effect: -abs(effect[1]))
        story.drivers = [
            f"{name} {'raised' if value > 0 else 'lowered'} the risk" for name, value in strongest[:DRIVERS]
        ]
    story.predicted = [story.asked * curve.quantile(level, usual) for level in (0.1, 0.5, 0.9)]
    story.chance_over_limit = curve.chance_above(share)
    story.ladder = list(zip((story.asked * curve.limits).tolist(), curve.chances.tolist(), strict=True))


def _rules(connection: sa.Connection, row: sa.Row[Any]) -> list[str]:
    if not row.rules:
        return []
    text = next((each.settings for each in policy_history(connection, row.cluster) if each.version == row.policy), None)
    listed = json.loads(text)["rule"] if text else None
    return [
        f"rule {number}" + (f": {json.dumps(listed[int(number) - 1])}" if listed else "")
        for number in row.rules.split(",")
    ]


def _resource_lines(title: str, part: ResourceStory, show: Callable[[float | None], str], verb: str) -> Iterator[str]:
    given = f"{verb} {show(part.given)}" if part.given != part.asked else "left as asked"
    yield ""
    yield f"{title}: asked {show(part.asked) or 'unknown'}, {given}, used {show(part.used) or 'unknown'}"
    yield f"  Reason: {part.reason} ({part.because})"
    if part.predicted:
        low, likely, high = map(show, part.predicted)
        yield f"  Predicted: {likely}, and 8 times in 10 from {low} to {high}"
        yield f"  Chance of passing {show(part.given)}: at most {part.chance_over_limit:.1%}"
    if part.method:
        yield f"  Forecast from {Basis(Method(part.method), part.method_runs or 0).words}"
    yield from (f"  Feature: {driver}" for driver in part.drivers)


def _frequency_lines(part: FrequencyStory) -> Iterator[str]:
    verb = "would have applied" if part.mode == "shadow" else "applied"
    yield ""
    yield f"CPU frequency: {f'{verb} {part.frequency_mhz} MHz' if part.frequency_mhz else 'left as asked'}"
    yield f"  Reason: {part.reason} ({part.because})"
    if part.expected_saving is not None:
        yield f"  Predicted: {part.expected_saving:.1%} less energy, and {part.expected_slowdown:.1%} more time"


def explanation_lines(story: Explanation) -> Iterator[str]:
    yield from (*story.summary, "", *decision_lines(story))


def decision_lines(story: Explanation) -> Iterator[str]:
    yield f"Job {story.job_id or '(not seen yet)'}, {story.name}, of {story.user}, submitted {story.time[:19]}"
    changed = "changed" if story.applied else "not changed" if story.job_id else "no job has been seen with its token"
    yield f"Mode {story.mode or 'unknown'}; {changed}; outcome {story.outcome or 'not known yet'}"
    would = "would have " if story.mode == "shadow" else ""
    yield from _resource_lines(
        "Memory per node", story.memory, format_mib, would + ("booked" if story.lent else "applied")
    )
    if story.lent:
        yield "  A loan: it may use all that it asked for, and on a full node is paused until there is room"
    if late := story.late:
        title = f"Memory while it waited, as of {late.time[:19]}"
        yield from _resource_lines(title, late.memory, format_mib, "applied")
    verb = "planned" if story.planned_time_s else "applied"
    yield from _resource_lines("Time", story.time_limit, format_seconds, would + verb)
    if story.planned_time_s:
        yield "  A soft limit: the scheduler plans with it, and the job keeps its own limit"
    if story.energy:
        yield from _frequency_lines(story.energy)
    for title, listed in (("Similar past jobs", story.similar), ("Its runs", story.runs)):
        if listed:
            yield from ("", f"{title}:")
        for run in listed:
            peak = f"{format_mib(run.peak_memory_mib)} ({run.peak_source})" if run.peak_source else "unmeasured"
            took = format_seconds(run.elapsed_s) + (f" at {run.frequency_mhz} MHz" if run.frequency_mhz else "")
            yield "  ".join(("", run.job_id, run.end_time[:19], run.state, peak, took, run.name))
    if story.events:
        yield from ("", "Afterwards:", *(f"  {event}" for event in story.events))
    yield from ("", f"Model {story.model or 'none'}, policy {story.policy or 'unknown'}, token {story.token}")
    yield from story.rules or ["No rule matched; the site's settings applied"]


def explain_job(store: Store, cluster_name: str | None, job_id: str, owner: str | None) -> dict[str, Any]:
    """The same answer whether an admin reads the store or a user asks the service."""
    with store.transaction() as connection:
        reference = job_id[:64].encode("ascii", errors="replace").decode().replace("\0", "?")
        story = explain(connection, local_cluster(connection, cluster_name), reference, owner)
    return {"result": msgspec.to_builtins(story), "lines": list(explanation_lines(story))}
