"""What is expected of one job."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import exp, nan

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from feature_store.features.families import keys_of
from feature_store.features.summaries import NO_SUMMARY
from feature_store.request import Request
from feature_store.resource import TIME
from feature_store.units import DAY, MINUTE
from trainer.features.inputs import CURRENT, FeatureSet, Floats
from trainer.features.job import Group, Job, jobs_of
from trainer.features.size_model import Basis, Method, size_models_key
from trainer.model.curve import Curve
from trainer.model.model import Model

RETRY_WITHIN_S = 2 * DAY
_RISING_FROM = 0.05
# The time since the last run is a feature, so a kept forecast slowly goes out of date.
KEPT_S, MAX_KEPT = MINUTE, 1000


class PastRuns(Struct, frozen=True, gc=False):
    """What the owner's earlier runs show of one resource, apart from any model."""

    user_runs: float
    family_runs: float
    # When the family's last run ended, or the owner's if the family is new.
    last_end: float
    # The largest recent use by the family, at the size of this job's hints, as a multiple of this request. NaN if none.
    family_max: float
    # The same over two months, if the family's runs all used much the same; else NaN.
    steady_max: float
    # The family has runs that succeeded, but accounting measured none of them well enough.
    unmeasured: bool
    overused: bool
    # How many of the latest runs with this name and request Slurm proved short, and what they need.
    proven_short: float
    short_need: float
    raise_failed: bool
    # The last run of this name failed, and this request is larger.
    retry: bool


class Forecast(Struct, frozen=True, dict=True, kw_only=True):
    """The jobs of a burst share one."""

    # Each has one for each resource. A resource with no model has no curve.
    curves: list[Curve | None]
    past: list[PastRuns]
    inputs: Floats
    # When the last known run with this exact name ended; 0 if there is none.
    name_ended_at: float
    # One for each resource.
    bases: Sequence[Basis] = ()
    # The layout of the inputs.
    features: FeatureSet = CURRENT

    @cached_property
    def hedged_time(self) -> Curve:
        """The mean of the model's curve and the plain evidence, since a few bursts can make a model too sure.

        That evidence is the family's runs with this request. A new user's job may end at any time within its request.
        """
        curve = self.curves[TIME]
        assert curve
        plain = self.features.share_above(self.inputs[TIME], "share_fitted.family_and_request", np.log(curve.limits))
        if not self.past[TIME].user_runs:
            plain = 1 - curve.limits
        return curve if plain is None else Curve(curve.limits, (curve.chances + plain) / 2)


class Forecaster:
    def __init__(self, model: Model | None, with_size_models: bool = True) -> None:
        self.model, self._with_size_models = model, with_size_models
        self._kept: dict[tuple[object, ...], Forecast] = {}
        self._kept_since = 0.0

    def forecast(self, submission: Request, summaries_of: Callable[[tuple[int, ...]], bytes], now: float) -> Forecast:
        summaries = summaries_of(keys_of(submission))
        if submission.wider_family and summaries.startswith(NO_SUMMARY, Group.FAMILY * len(NO_SUMMARY)):
            submission = replace(submission, family=submission.wider_family)
            summaries = summaries_of(keys_of(submission))
        is_sized = submission.size_hints and self._with_size_models
        size_models = summaries_of((size_models_key(submission.family),)) if is_sized else b""
        return self.forecast_from(submission, summaries, size_models, now)

    def forecast_from(self, submission: Request, summaries: bytes, size_models: bytes, now: float) -> Forecast:
        """Jobs come in bursts, so a forecast is kept for a little while, for jobs with the same request and history."""
        if not 0 <= now - self._kept_since < KEPT_S or len(self._kept) >= MAX_KEPT:
            self._kept, self._kept_since = {}, now
        request = (submission.nodes, submission.cpus, submission.memory_mib, submission.time_limit_s)
        situation = (summaries, size_models, request, submission.size_hints)
        if not (expected := self._kept.get(situation)):
            expected = self._kept[situation] = self._forecast(jobs_of(submission, summaries, now, size_models))
        return expected

    def _forecast(self, jobs: list[Job]) -> Forecast:
        features = self.model.features if self.model else CURRENT
        inputs = features.inputs(jobs)
        return Forecast(
            curves=self.model.curves_of_job(inputs) if self.model else [None, None],
            past=[_past_runs(job) for job in jobs],
            inputs=inputs,
            features=features,
            name_ended_at=jobs[TIME].groups[Group.EXACT_NAME].last_end,
            bases=[job.basis or Basis(Method.MODEL, int(job.groups[Group.FAMILY].count)) for job in jobs],
        )


def _past_runs(job: Job) -> PastRuns:
    user, _, user_and_request, family, exact_name, same_request = job.groups[: Group.FAMILY_SCRIPT_AND_REQUEST]
    just_failed = exact_name.last_failed > 0 and job.now - exact_name.last_end < RETRY_WITHIN_S
    return PastRuns(
        user_runs=user.count,
        family_runs=family.count,
        last_end=family.last_end or user.last_end,
        family_max=exp(family.max - job.request),
        steady_max=exp(family.long_max - job.request) if job.is_settled else nan,
        unmeasured=not family.count and family.failed_share < 1,
        overused=user.overused + user_and_request.overused + family.overused > 0,
        proven_short=same_request.proven_short,
        short_need=exp(same_request.short_need - job.request),
        raise_failed=family.raise_failed > 0,
        retry=just_failed and job.request - exact_name.last_request > _RISING_FROM,
    )
