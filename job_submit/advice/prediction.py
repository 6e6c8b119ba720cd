"""What a job is likely to use, and what to ask for."""

import time
from collections.abc import Iterator
from math import ceil
from typing import Any

import msgspec

from feature_store.errors import SlurmfitError
from feature_store.families import size_hints_in
from feature_store.features import MEMORY, TIME
from feature_store.limits import SiteLimits
from feature_store.lookups import Lookups, open_lookups
from feature_store.units import format_mib, format_seconds
from job_submit.advice.sbatch import sbatch_lines
from job_submit.policy.config import Config
from job_submit.server.protocol import PROTOCOL, HookRequest, parse_request
from job_submit.server.resolve import resolve
from trainer.adviser import load_adviser
from trainer.forecast import Precedent, forecast
from trainer.habits import CLUSTER_RUNS, FAMILY_RUNS, USER_RUNS, habits_of
from trainer.inputs import UNKNOWN_MIB, UNLIMITED_S, Floats, inputs_of
from trainer.model import Model, StoredModel
from trainer.outlook import Outlook, quantile
from trainer.size_hints import HINTED_RUNS, Estimate, estimate_from_hints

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


def predict(lookups: Lookups, config: Config, hook: HookRequest, now: float) -> Prediction:
    cluster = lookups.cluster
    version, stored_limits = next(iter(lookups.rows("clusters", ("model", "limits"))), (None, None))
    if version is None:
        raise SlurmfitError(
            f"cluster {cluster} has no model yet. An admin needs to run `slurmfit ingest` and `slurmfit train`."
        )
    limits = msgspec.json.decode(stored_limits, type=SiteLimits) if stored_limits else None
    request, subject, _, comment = resolve(hook, limits, cluster)
    job, (settings, _) = request.submission, config.rulebook.resolve(subject)
    own = lookups.latest_runs(USER_RUNS, 'AND "user" = ?', job.user)
    if len(own) < max(1, settings.min_history):
        raise SlurmfitError(
            f"{job.user} has {len(own)} finished jobs on record, too few to go by. Ask again after a few more."
        )

    (stored,) = lookups.rows("models", StoredModel.__struct_fields__, "AND version = ?", version)
    expected = forecast(job, lookups.summaries, Model(StoredModel(*stored)), now)
    inputs = inputs_of(expected.rows)
    run_time = _estimate(expected.time, inputs[TIME], expected.time_precedent, job.time_limit_s or UNLIMITED_S)
    memory = _estimate(expected.memory, inputs[MEMORY], expected.memory_precedent, job.memory_mib or UNKNOWN_MIB)
    hinted_time = hinted_memory = None
    if hints := size_hints_in(comment):
        hinted_family = 'AND "user" = ? AND family = ? AND size_hints IS NOT NULL'
        past = lookups.latest_runs(HINTED_RUNS, hinted_family, job.user, job.family)
        hinted_time = estimate_from_hints(settings.complexity, job, hints, past, lambda run: run.elapsed_s)
        hinted_memory = estimate_from_hints(
            settings.memory_complexity, job, hints, past, lambda run: run.memory_needed_mib
        )
    run_time, memory = hinted_time or run_time, hinted_memory or memory

    used_cpus = failure_chance = None
    if adviser := load_adviser(lookups):
        family = lookups.latest_runs(FAMILY_RUNS, 'AND "user" = ? AND family = ?', job.user, job.family)
        used_cpus, failure_chance = adviser.advise(
            job, habits_of(job, family, own, lookups.latest_runs(CLUSTER_RUNS), now)
        )
    lines = sbatch_lines(
        memory and memory.safe / request.units_per_node,
        run_time and run_time.safe,
        "--mem-per-cpu" if request.per_cpu else "--mem",
    )
    # With several tasks, only the owner can tell which of the two counts to lower.
    if used_cpus and hook.tasks <= 1 and not request.per_cpu and ceil(used_cpus) <= job.cpus / 2:
        lines.append(f"#SBATCH --cpus-per-task={ceil(used_cpus)}")
    return Prediction(
        job.user,
        job.name,
        int(expected.time_precedent.family_runs),
        round(run_time.likely) if run_time else None,
        ceil(run_time.safe) if run_time else None,
        round(memory.likely) if memory else None,
        ceil(memory.safe) if memory else None,
        job.cpus,
        used_cpus and round(used_cpus, 2),
        failure_chance and round(failure_chance, 3),
        bool(hinted_time or hinted_memory),
        lines,
    )


def _estimate(outlook: Outlook | None, inputs: Floats, precedent: Precedent, asked: float) -> Estimate | None:
    if outlook is None or not precedent.user_runs or precedent.unmeasured:
        return None
    likely, safe = quantile(outlook, inputs, 0.5), quantile(outlook, inputs, SAFE_SHARE)
    return Estimate(asked * likely, asked * (max(safe, precedent.short_need) if precedent.proven_short else safe))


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


def predict_job(config: Config, cluster_name: str | None, user: str, fields: dict[str, Any]) -> dict[str, Any]:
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
    with open_lookups(config.database_url, cluster_name) as lookups:
        prediction = predict(lookups, config, hook, time.time())
    return {"result": msgspec.to_builtins(prediction), "lines": list(prediction_lines(prediction))}
