"""Why one job was or was not changed, and what became of it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from math import nan
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from feature_store.db.clusters import local_cluster
from feature_store.db.decision_queries import events_of, find_decision, policy_history
from feature_store.db.run_table import latest_runs, read_runs
from feature_store.db.schema import runs
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from feature_store.records import Run
from feature_store.resource import MEMORY, TIME, Resource
from feature_store.units import format_mib, format_seconds, format_time
from job_submit.policy.reasons import Reason
from job_submit.server.evidence import unpack_evidence
from trainer.features import first_format
from trainer.model.curve import USUAL_USE
from trainer.model.model import Model
from trainer.training.registry import load_model

SIMILAR_RUNS, OWN_RUNS, DRIVERS = 5, 20, 3


class ResourceStory(Struct):
    """Sizes are MiB per node, or seconds."""

    asked: float | None
    given: float | None
    used: float | None
    reason: str
    because: str
    # The 10th, 50th and 90th percentiles of the forecast.
    predicted: list[float] = []
    chance_over_limit: float | None = None
    drivers: list[str] = []
    ladder: list[tuple[float, float]] = []


class RunStory(Struct):
    job_id: str
    name: str
    end_time: str
    state: str
    peak_memory_mib: float | None
    elapsed_s: int


class Explanation(Struct):
    job_id: str | None
    token: str
    user: str
    name: str
    time: str
    mode: str
    applied: bool
    reason: str
    outcome: str | None
    model: int | None
    policy: str | None
    rules: list[str]
    memory: ResourceStory
    time_limit: ResourceStory
    similar: list[RunStory]
    events: list[str]
    runs: list[RunStory]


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
    earlier = (runs.c.cluster == cluster, runs.c.user == row.user, runs.c.end_time < row.time)
    similar = latest_runs(connection, *earlier, runs.c.family == row.family, limit=SIMILAR_RUNS)
    peak_mib = max((run.peak_memory_mib for run in own if run.peak_memory_mib), default=None)
    stories = [
        _story(row.requested_memory_mib, row.memory_mib, peak_mib, row.memory_reason or row.reason),
        _story(
            row.requested_time_limit_s,
            row.time_limit_s,
            max((run.elapsed_s for run in own), default=None),
            row.time_reason or row.reason,
        ),
    ]
    if row.evidence:
        model = None
        with suppress(SlurmfitError):
            model = load_model(connection, cluster, row.model)
        for resource in (MEMORY, TIME):
            _add_forecast(stories[resource], resource, row.evidence, model)
    if own and own[0].cpus > own[0].requested_cpus:
        _count_added_cpus(stories[MEMORY], own[0])
    events = [event for event in events_of(connection, row.token) if not task or event.job_id == reference]
    return Explanation(
        job_id=reference if task else row.job_id,
        token=row.token,
        user=row.user,
        name=row.name,
        time=format_time(row.time),
        mode=row.mode,
        applied=bool(row.applied),
        reason=row.reason,
        outcome=row.outcome,
        model=row.model,
        policy=row.policy,
        rules=_rules(connection, row),
        memory=stories[MEMORY],
        time_limit=stories[TIME],
        similar=[_run_story(run) for run in similar or latest_runs(connection, *earlier, limit=SIMILAR_RUNS)],
        events=[f"{format_time(each.time)[:19]} job {each.job_id} {each.kind}: {each.detail}" for each in events],
        runs=[_run_story(run) for run in own],
    )


def _story(asked: float | None, given: float | None, used: float | None, reason: str) -> ResourceStory:
    return ResourceStory(asked, given, used, reason, next((each.words for each in Reason if each == reason), ""))


def _count_added_cpus(memory: ResourceStory, run: Run) -> None:
    """The hook saw the CPUs that were asked, but a request per CPU grows with those that Slurm gave."""
    if memory.asked and memory.given and run.requested_memory_mib:
        memory.given = round(memory.given * run.requested_memory_mib / memory.asked)
        memory.asked = round(run.requested_memory_mib)


def _run_story(run: Run) -> RunStory:
    state = "OUT_OF_MEMORY" if run.out_of_memory else run.state
    return RunStory(run.job_id, run.name, format_time(run.end_time), state, run.peak_memory_mib, run.elapsed_s)


def _add_forecast(story: ResourceStory, resource: Resource, packed: bytes, model: Model | None) -> None:
    curves, inputs = unpack_evidence(packed)
    curve, row = curves[resource], inputs[resource]
    if not curve or not story.asked or not story.given:
        return
    share, usual = story.given / story.asked, nan
    if model and resource in model.classifiers:
        row = first_format.with_margins(row) if model.stored.format == 1 and len(row) == first_format.WIDTH else row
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


def explanation_lines(story: Explanation) -> Iterator[str]:
    shadow = story.mode == "shadow"
    yield f"Job {story.job_id or '(not seen yet)'}, {story.name}, of {story.user}, submitted {story.time[:19]}"
    changed = "changed" if story.applied else "not changed" if story.job_id else "no job has been seen with its token"
    yield f"Mode {story.mode or 'unknown'}; {changed}; outcome {story.outcome or 'not known yet'}"
    for title, part, show in (
        ("Memory per node", story.memory, format_mib),
        ("Time", story.time_limit, format_seconds),
    ):
        yield ""
        given = (
            f"{'would have applied' if shadow else 'applied'} {show(part.given)}"
            if part.given != part.asked
            else "left as asked"
        )
        yield f"{title}: asked {show(part.asked) or 'unknown'}, {given}, used {show(part.used) or 'unknown'}"
        yield f"  Reason: {part.reason} ({part.because})"
        if part.predicted:
            low, likely, high = map(show, part.predicted)
            yield f"  Predicted: {likely}, and 8 times in 10 from {low} to {high}"
            yield f"  Chance of passing {show(part.given)}: at most {part.chance_over_limit:.1%}"
        yield from (f"  Feature: {driver}" for driver in part.drivers)
    for title, listed in (("Similar past jobs", story.similar), ("Its runs", story.runs)):
        if listed:
            yield from ("", f"{title}:")
        for run in listed:
            peak = format_mib(run.peak_memory_mib) or "unmeasured"
            yield "  ".join(
                ("", run.job_id, run.end_time[:19], run.state, peak, format_seconds(run.elapsed_s), run.name)
            )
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
