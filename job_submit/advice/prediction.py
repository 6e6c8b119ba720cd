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
from feature_store.features.families import MAX_HINTS, hint_values, ignored_hints_in
from feature_store.features.windows import WINDOW_RUNS
from feature_store.resource import RESOURCES, TIME
from feature_store.slurm.limits import SiteLimits
from feature_store.units import format_mib, format_seconds
from job_submit.advice.gpus import gpu_advice
from job_submit.config.loading import Config
from job_submit.reports.sbatch_lines import sbatch_lines
from job_submit.server.protocol import PROTOCOL, HookRequest, parse_request, text_of
from job_submit.server.resolve import resolve
from trainer.advice.estimates import Estimate, estimate, with_usual_request
from trainer.advice.features import CLUSTER_RUNS, FAMILY_RUNS, USER_RUNS, Situation, feature_table
from trainer.advice.size_hints import estimate_from_hints
from trainer.advice.storage import load_adviser
from trainer.features.size_model import Basis, Method
from trainer.model.forecast import Forecaster
from trainer.training.registry import load_model
from trainer.training.size_fitting import MOST_RUNS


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
    requested_gpus: int
    used_gpus: float | None
    gpu_memory_mib: int | None
    time_method: Method | None
    time_runs: int
    memory_method: Method | None
    memory_runs: int
    size_hints: dict[str, float]
    ignored_hints: list[str]


def predict(
    connection: sa.Connection, cluster: str, config: Config, hook: HookRequest, gpu_option: str, now: float
) -> Prediction:
    version, stored_limits = read_state(connection, cluster).model, read_limits(connection, cluster)
    limits = msgspec.json.decode(stored_limits, type=SiteLimits) if stored_limits else None
    request = resolve(hook, limits, cluster)
    # Advice tries other counts of CPUs, which must not move the memory.
    job = replace(request, asked_mib=request.memory_mib, per_cpu=False)
    settings, _ = config.rule_set.resolve(job)
    of_user = (runs.c.cluster == cluster, runs.c.user == job.user)
    own = latest_runs(connection, *of_user, limit=USER_RUNS)
    for key in filter(None, (job.family, job.wider_family)):
        of_family = (*of_user, runs.c.family == key)
        if family := latest_runs(connection, *of_family, limit=FAMILY_RUNS):
            break
    usual, family_runs = job, min(len(family), WINDOW_RUNS)
    estimates: list[Estimate | None] = [None, None]
    if version is not None:
        model = load_model(connection, cluster, version)
        # The stored size models may lack the latest runs and rules, so advice fits its own below.
        forecaster = Forecaster(model, with_size_models=False)
        forecast_of = partial(forecaster.forecast, summaries_of=partial(summaries_of, connection, cluster), now=now)
        usual, family_runs = with_usual_request(job, family, forecast_of), int(forecast_of(job).past[TIME].family_runs)
        estimates = [estimate(resource, job, usual, model, forecast_of) for resource in RESOURCES]
    if job.size_hints:
        past = latest_runs(connection, *of_family, runs.c.size_hints.is_not(None), limit=MOST_RUNS)
        for resource, formula in zip(RESOURCES, (settings.memory_complexity, settings.complexity), strict=True):
            estimates[resource] = estimate_from_hints(resource, formula, job, past, estimates[resource])
    if version is None and not any(estimates):
        raise SlurmfitError(
            f"cluster {cluster} has no model yet. An admin needs to run `slurmfit ingest` and `slurmfit train`."
        )
    if len(own) < max(1, settings.min_history):
        raise SlurmfitError(
            f"{job.user} has {len(own)} finished jobs on record, too few to go by. Ask again after a few more."
        )
    memory, run_time = estimates

    used_cpus = failure_chance = None
    if adviser := load_adviser(connection, cluster):
        everyone = latest_runs(connection, runs.c.cluster == cluster, limit=CLUSTER_RUNS)
        table = feature_table(
            [Situation(job=replace(usual, cpus=job.cpus), now=now, family=family, user=own, cluster=everyone)]
        )
        chances = [
            float(adviser.failure_chances(table)[0]),
            *(each.chance_short for each in (memory, run_time) if each),
        ]
        shares, failure_chance = adviser.cpu_shares(table), max(chances)
        used_cpus = None if shares is None else float(shares[0]) * job.cpus
    lines = sbatch_lines(
        memory and memory.safe / request.units_per_node,
        run_time and run_time.safe,
        "--mem-per-cpu" if request.per_cpu else "--mem",
    )
    # With several tasks, only the owner can tell which of the two counts to lower.
    if used_cpus and hook.tasks <= 1 and not request.per_cpu and ceil(used_cpus) <= job.cpus / 2:
        lines.append(f"#SBATCH --cpus-per-task={ceil(used_cpus)}")
    gpus = gpu_advice(gpu_option, job.nodes, max(1, hook.tasks), family)
    return Prediction(
        user=job.user,
        name=job.name,
        family_runs=family_runs,
        likely_time_s=round(run_time.likely) if run_time else None,
        safe_time_s=ceil(run_time.safe) if run_time else None,
        likely_memory_mib=round(memory.likely) if memory else None,
        safe_memory_mib=ceil(memory.safe) if memory else None,
        requested_cpus=job.cpus,
        used_cpus=used_cpus and round(used_cpus, 2),
        failure_chance=failure_chance and round(failure_chance, 3),
        from_size_hints=any(each.basis.method is not Method.MODEL for each in estimates if each),
        sbatch=lines + gpus.sbatch,
        requested_gpus=gpus.requested,
        used_gpus=gpus.used,
        gpu_memory_mib=gpus.memory_mib,
        time_method=run_time.basis.method if run_time else None,
        time_runs=run_time.basis.runs if run_time else 0,
        memory_method=memory.basis.method if memory else None,
        memory_runs=memory.basis.runs if memory else 0,
        size_hints=hint_values(job.size_hints),
        ignored_hints=ignored_hints_in(text_of(hook.comment)),
    )


def prediction_lines(prediction: Prediction) -> Iterator[str]:
    basis = (
        f"the last {prediction.family_runs} runs like it"
        if prediction.family_runs
        else "other jobs, as none of yours is like it"
    )
    yield f"{prediction.name}, going by {'its size hints' if prediction.from_size_hints else basis}:"
    for title, likely, safe, show in (
        ("Run time", prediction.likely_time_s, prediction.safe_time_s, format_seconds),
        ("Memory per node", prediction.likely_memory_mib, prediction.safe_memory_mib, format_mib),
    ):
        yield f"  {title}: " + (f"likely {show(likely)}, safe {show(safe)}" if safe else "not known")
    for title, method, count in (
        ("Run time", prediction.time_method, prediction.time_runs),
        ("Memory", prediction.memory_method, prediction.memory_runs),
    ):
        if method and prediction.size_hints:
            yield f"  {title} is from {Basis(method, count).words}"
    if ignored := " ".join(prediction.ignored_hints):
        form = f"up to {MAX_HINTS} hints as size.NAME=NUMBER, with names of a to z and _, and numbers like 5 or 2.5e18"
        yield f"  Ignored {ignored}. Give {form}."
    if prediction.used_cpus is not None:
        yield f"  CPUs kept busy: {prediction.used_cpus:.1f} of {prediction.requested_cpus}"
    if gpus := prediction.requested_gpus:
        used, mib = prediction.used_gpus, prediction.gpu_memory_mib
        yield "  GPUs kept busy: " + ("not known" if used is None else f"at most {used:.1f} of {gpus}")
        yield "  GPU memory in all: " + ("not known" if mib is None else f"at most {format_mib(mib)}")
        if used == mib == 0:
            yield "  Its recent runs never touched a GPU, so it may not need one."
    if prediction.failure_chance is not None:
        yield f"  Chance of failing: {prediction.failure_chance:.0%}"
    yield from prediction.sbatch


def predict_job(
    store: Store, config: Config, cluster_name: str | None, user: str, fields: dict[str, Any]
) -> dict[str, Any]:
    """`fields` are those of the hook's request, and `gpu_option`. Whatever user they name, the answer is for `user`."""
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
        cluster = local_cluster(connection, cluster_name)
        prediction = predict(connection, cluster, config, hook, str(fields.get("gpu_option", "")), time.time())
    return {"result": msgspec.to_builtins(prediction), "lines": list(prediction_lines(prediction))}
