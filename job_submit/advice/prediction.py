"""What a job is likely to use, and what to ask for."""

import time
from collections.abc import Iterator
from functools import partial
from math import ceil
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from feature_store.db.clusters import local_cluster, read_limits, read_state
from feature_store.db.feature_table import summaries_of
from feature_store.db.run_table import latest_runs
from feature_store.db.schema import runs
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from feature_store.features.families import size_hints_in
from feature_store.resource import MEMORY, TIME, Resource
from feature_store.slurm.limits import SiteLimits
from feature_store.units import format_mib, format_seconds
from job_submit.config.loading import Config
from job_submit.reports.sbatch_lines import sbatch_lines
from job_submit.server.protocol import PROTOCOL, HookRequest, parse_request
from job_submit.server.resolve import resolve
from trainer.advice.features import CLUSTER_RUNS, FAMILY_RUNS, USER_RUNS, Situation, feature_table
from trainer.advice.size_hints import HINTED_RUNS, Estimate, estimate_from_hints
from trainer.features.job import UNKNOWN_MIB, UNLIMITED_S
from trainer.model.curve import USUAL_USE
from trainer.model.forecast import Forecast, Forecaster
from trainer.model.model import Model
from trainer.training.registry import load_adviser, load_model

# A request is called safe if this share of such jobs stay within it.
SAFE_SHARE = 0.98


class Prediction(msgspec.Struct):
    user: str
    name: str
    family_runs: int
    likely_time_s: int | None
    safe_time_s: int | None
    likely_memory_mib: int | None
    safe_memory_mib: int | None
    requested_cpus: int
    used_cpus: float | None
    failure_chance: float | None
    from_size_hints: bool
    sbatch: list[str]


def predict(connection: sa.Connection, cluster: str, config: Config, hook: HookRequest, now: float) -> Prediction:
    version, stored_limits = read_state(connection, cluster).model, read_limits(connection, cluster)
    if version is None:
        raise SlurmfitError(
            f"cluster {cluster} has no model yet. An admin needs to run `slurmfit ingest` and `slurmfit train`."
        )
    limits = msgspec.json.decode(stored_limits, type=SiteLimits) if stored_limits else None
    request, subject, _, comment = resolve(hook, limits, cluster)
    job = replace(request.submission, size_hints=size_hints_in(comment))
    settings, _ = config.rule_set.resolve(subject)
    of_user = (runs.c.cluster == cluster, runs.c.user == job.user)
    of_family = (*of_user, runs.c.family == job.family)
    own = latest_runs(connection, *of_user, limit=USER_RUNS)
    if len(own) < max(1, settings.min_history):
        raise SlurmfitError(
            f"{job.user} has {len(own)} finished jobs on record, too few to go by. Ask again after a few more."
        )

    model = load_model(connection, cluster, version)
    expected = Forecaster(model).forecast(job, partial(summaries_of, connection, cluster), now)
    run_time = _estimate(TIME, expected, model, job.time_limit_s or UNLIMITED_S)
    memory = _estimate(MEMORY, expected, model, job.memory_mib or UNKNOWN_MIB)
    hinted_time = hinted_memory = None
    if hints := job.size_hints:
        past = latest_runs(connection, *of_family, runs.c.size_hints.is_not(None), limit=HINTED_RUNS)
        hinted_time = estimate_from_hints(settings.complexity, job, hints, past, lambda run: run.elapsed_s)
        hinted_memory = estimate_from_hints(
            settings.memory_complexity, job, hints, past, lambda run: run.memory_needed_mib
        )
    run_time, memory = hinted_time or run_time, hinted_memory or memory

    used_cpus = failure_chance = None
    if adviser := load_adviser(connection, cluster):
        family = latest_runs(connection, *of_family, limit=FAMILY_RUNS)
        everyone = latest_runs(connection, runs.c.cluster == cluster, limit=CLUSTER_RUNS)
        table = feature_table([Situation(job=job, now=now, family=family, user=own, cluster=everyone)])
        shares, failure_chance = adviser.cpu_shares(table), float(adviser.failure_chances(table)[0])
        used_cpus = None if shares is None else float(shares[0]) * job.cpus
    lines = sbatch_lines(
        memory and memory.safe / request.units_per_node,
        run_time and run_time.safe,
        "--mem-per-cpu" if request.per_cpu else "--mem",
    )
    # With several tasks, only the owner can tell which of the two counts to lower.
    if used_cpus and hook.tasks <= 1 and not request.per_cpu and ceil(used_cpus) <= job.cpus / 2:
        lines.append(f"#SBATCH --cpus-per-task={ceil(used_cpus)}")
    return Prediction(
        user=job.user,
        name=job.name,
        family_runs=int(expected.past[TIME].family_runs),
        likely_time_s=round(run_time.likely) if run_time else None,
        safe_time_s=ceil(run_time.safe) if run_time else None,
        likely_memory_mib=round(memory.likely) if memory else None,
        safe_memory_mib=ceil(memory.safe) if memory else None,
        requested_cpus=job.cpus,
        used_cpus=used_cpus and round(used_cpus, 2),
        failure_chance=failure_chance and round(failure_chance, 3),
        from_size_hints=bool(hinted_time or hinted_memory),
        sbatch=lines,
    )


def _estimate(resource: Resource, expected: Forecast, model: Model, asked: float) -> Estimate | None:
    curve, past = expected.curves[resource], expected.past[resource]
    if curve is None or not past.user_runs or past.unmeasured:
        return None
    usual = float(model.features.value(expected.inputs[resource], USUAL_USE))
    likely, safe = curve.quantile(0.5, usual), curve.quantile(SAFE_SHARE, usual)
    return Estimate(likely=asked * likely, safe=asked * (max(safe, past.short_need) if past.proven_short else safe))


def prediction_lines(prediction: Prediction) -> Iterator[str]:
    basis = (
        f"the last {prediction.family_runs} runs like it"
        if prediction.family_runs
        else "your other jobs, as none is like it"
    )
    yield f"{prediction.name}, going by {'its size hints' if prediction.from_size_hints else basis}:"
    for title, likely, safe, show in (
        ("Run time", prediction.likely_time_s, prediction.safe_time_s, format_seconds),
        ("Memory per node", prediction.likely_memory_mib, prediction.safe_memory_mib, format_mib),
    ):
        yield f"  {title}: " + (f"likely {show(likely)}, safe {show(safe)}" if safe else "not known")
    if prediction.used_cpus is not None:
        yield f"  CPUs kept busy: {prediction.used_cpus:.1f} of {prediction.requested_cpus}"
    if prediction.failure_chance is not None:
        yield f"  Chance of failing: {prediction.failure_chance:.0%}"
    yield from prediction.sbatch


def predict_job(
    store: Store, config: Config, cluster_name: str | None, user: str, fields: dict[str, Any]
) -> dict[str, Any]:
    """`fields` are those of the hook's request. Whatever user they name, the answer is for `user`."""
    # The hook sends each byte of its text as one character.
    as_sent = {
        name: value.encode(errors="replace").decode("latin-1") if isinstance(value, str) else value
        for name, value in (fields | {"user": user, "protocol": PROTOCOL, "id": "advice"}).items()
    }
    try:
        hook = parse_request(msgspec.json.encode(as_sent))
    except (ValueError, OverflowError):
        raise SlurmfitError("Slurm would not take that request. Check its memory, time, nodes and CPUs.") from None
    with store.transaction() as connection:
        prediction = predict(connection, local_cluster(connection, cluster_name), config, hook, time.time())
    return {"result": msgspec.to_builtins(prediction), "lines": list(prediction_lines(prediction))}
