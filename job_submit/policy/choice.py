"""What a decision starts from, and what it gives."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from msgspec import Struct

from feature_store.slurm.limits import Allowance
from job_submit.config.settings import JobSettings
from job_submit.policy.brief_runs import BriefRuns
from job_submit.policy.budget import Terms
from job_submit.policy.reasons import Reason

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


class Decision(NamedTuple):
    """Can be indexed by Resource."""

    memory: Choice
    time: Choice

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
