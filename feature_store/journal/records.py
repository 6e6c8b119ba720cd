"""What the server and the guardian write to the journal, on the way to the store."""

from enum import StrEnum

from msgspec import Struct


class DecisionRecord(Struct, frozen=True, gc=False, tag="decision"):
    """Memory is MiB per node. In shadow mode the limits are those that would have been applied."""

    token: str
    cluster: str
    time: float
    user: str
    account: str = ""
    partition: str = ""
    qos: str = ""
    name: str = ""
    family: int = 0
    tasks: int = 1
    mode: str = ""
    reason: str = ""
    memory_reason: str = ""
    time_reason: str = ""
    requested_memory_mib: int | None = None
    memory_mib: int | None = None
    requested_time_limit_s: int | None = None
    time_limit_s: int | None = None
    marker: str = ""
    rules: str = ""
    model: int | None = None
    policy: str | None = None
    size_hints: str | None = None
    evidence: bytes | None = None
    # Slurm books `memory_mib`, but the job may use all that it asked for.
    lent: bool = False
    # What the scheduler plans with, where the job keeps its own time limit.
    planned_time_s: int | None = None
    # For tasks that were sized while they waited: the token of the decision at their submission.
    follows: str | None = None
    # Of the CPU frequency, which has a mode of its own. All are unset while that is off.
    energy_mode: str | None = None
    energy_reason: str | None = None
    frequency_mhz: int | None = None
    expected_saving: float | None = None
    expected_slowdown: float | None = None
    # A digest that accounting cannot give, for the job's runs.
    script: int = 0


class Sighting(Struct, frozen=True, gc=False, tag="sighting"):
    """A job that was seen with a marker, in the queue or in accounting."""

    cluster: str
    job_id: str
    user: str
    marker: str
    cpus_per_node: float
    account: str = ""
    partition: str = ""
    name: str = ""
    outcome: str | None = None
    outcome_time: int | None = None


class EventKind(StrEnum):
    # A waiting job's memory was capped.
    SIZED = "sized"
    EXTENDED = "extended"
    RESTORED = "restored"
    # Rerun as asked, because a cap is known to have stopped it.
    RESCUED = "rescued"
    # Rerun as asked, because it failed under a hard memory cap. The cap is to blame only if the rerun completes.
    RERUN = "rerun"
    # Killed under a cap and not rerun, such as a --no-requeue job that a rule allowed to be capped.
    KILLED = "killed"
    # No longer written, but stores and journals hold it.
    FAILING = "failing"
    LEFT_AS_SET = "left_as_set"


class Event(Struct, frozen=True, gc=False, tag="event"):
    token: str
    job_id: str
    kind: EventKind
    detail: str
    cluster: str
    time: float
    user: str
    family: int
    core_seconds: int = 0


class PolicyRecord(Struct, frozen=True, tag="policy"):
    cluster: str
    loaded_at: float
    version: str
    settings: str


LogRecord = DecisionRecord | Sighting | Event | PolicyRecord
RERUN_EVENTS = (EventKind.RESCUED, EventKind.RERUN)
HARM_EVENTS = (*RERUN_EVENTS, EventKind.KILLED)
REBUILT = "rebuilt_from_marker"
