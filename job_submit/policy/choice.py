"""What a decision starts from, and what it gives."""

from collections.abc import Sequence
from math import ceil, inf
from typing import NamedTuple

from msgspec import Struct

from feature_store.marker import LowerFrequency
from feature_store.request import Request
from feature_store.resource import TIME, Resource
from feature_store.slurm.limits import Allowance
from job_submit.config.settings import JobSettings, Mode
from job_submit.policy.brief_runs import BriefRuns
from job_submit.policy.budget import Terms
from job_submit.policy.reasons import Reason
from trainer.energy.plans import FrequencyPlan
from trainer.model.curve import Curve
from trainer.model.forecast import Forecast

# Keeps a float32 share of a request from rounding a limit up by a whole unit.
ROUNDING = 1.00001


class Site(Struct, frozen=True, gc=False, kw_only=True):
    """The state of the cluster at this moment."""

    paused: bool = False
    # A trial has drawn this period to be left alone.
    in_control_period: bool = False
    guardian_alive: bool = True
    epilog_installed: bool = True
    ingest_stale: bool = False
    memory_scheduled: bool = True
    memory_enforced: bool = True
    # A job that passes a hard memory cap fails, in a way that the epilog can see.
    caps_kill: bool = True
    updates_refused: bool = False
    # How many time caps the guardian can extend at once. None is any number.
    extendable: int | None = None
    # Until the next reservation on nodes that the job could get.
    reservation_in_s: float = inf
    time_min_is_soft: bool = False
    task_prolog_installed: bool = True
    takes_frequency: bool = True
    # A job that is resubmitted to another cluster keeps its lowered request, and loses its marker.
    federated: bool = False


class Policy(Struct, frozen=True, gc=False, kw_only=True):
    """Everything that bears on one job, apart from its request and its forecast."""

    settings: JobSettings
    site: Site
    allowance: Allowance | None
    terms: Terms
    size_classes_mib: Sequence[int] = ()
    # For each resource: the family's capped jobs that have not ended, and whether this job looks like a larger retry.
    caps_in_flight: Sequence[int] = (0, 0)
    outgrown: Sequence[bool] = (False, False)
    # The user's memory caps in flight that their families' runs did not vouch for.
    unproven_in_flight: int = 0
    # On the whole cluster.
    time_caps_in_flight: int = 0
    backed_off: bool = False
    # When several users' jobs were last killed one after another. What ended before then is no longer evidence.
    wave_at: float = 0
    # Only if Slurm has measured none of the family's runs, because all were brief.
    brief_runs: BriefRuns | None = None
    # Per node, a hard cap that killed one of the family's jobs although no peak showed the need.
    too_low_mib: float = 0
    in_control_group: bool = False
    # What training chose for the family in this partition.
    frequency_plan: FrequencyPlan | None = None


class Case(Struct, frozen=True, gc=False, kw_only=True):
    """What each step of a decision gets, for one resource."""

    resource: Resource
    request: Request
    # In MiB of the request's form, or in seconds. 0 is unlimited or unknown.
    asked: float
    forecast: Forecast
    policy: Policy
    allowance: Allowance
    # The job would keep its own limit, and only the scheduler be told of a lower one.
    is_soft: bool

    @property
    def curve(self) -> Curve | None:
        return self.forecast.curves[self.resource]

    @property
    def has_history(self) -> bool:
        return self.forecast.past[self.resource].user_runs >= self.policy.settings.min_history

    @property
    def goes_by_forecast(self) -> bool:
        """The memory of a family that is too brief to measure is found by trying limits."""
        return self.resource is TIME or not self.policy.brief_runs


class Choice(Struct, frozen=True, gc=False):
    reason: Reason
    # The new limit, in MiB of the request's form or in seconds. None leaves the request as it is.
    limit: int | None = None
    proven: bool = True
    # How many tasks get a lower memory limit. It can be fewer than all only if they are already waiting.
    tasks: int = 0
    # The job's memory may be sized while it waits, once there is more evidence or less at stake.
    may_size_late: bool = False
    # That size would be a loan.
    awaits_loan: bool = False


class FrequencyDecision(Struct, frozen=True, gc=False, kw_only=True):
    mode: Mode
    reason: Reason
    # Both or neither.
    lower: LowerFrequency | None = None
    plan: FrequencyPlan | None = None


class Decision(NamedTuple):
    memory: Choice
    time: Choice
    # None while its mode is off.
    frequency: FrequencyDecision | None = None

    @classmethod
    def unchanged(cls, reason: Reason) -> "Decision":
        return cls(memory=Choice(reason), time=Choice(reason))

    @property
    def changes_job(self) -> bool:
        return bool(self.memory.limit or self.time.limit)

    @property
    def reason(self) -> str:
        if self.memory.reason is self.time.reason:
            return str(self.memory.reason)
        return "memory:" + self.memory.reason + " time:" + self.time.reason


def rounded_up(limit: float, unit: int) -> int:
    return ceil(limit / unit / ROUNDING) * unit
