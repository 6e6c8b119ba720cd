"""What `explain --json` prints."""

from msgspec import Struct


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
    # What the forecast went by. Older decisions do not record it.
    method: str | None = None
    method_runs: int | None = None


class RunStory(Struct):
    job_id: str
    name: str
    end_time: str
    state: str
    peak_memory_mib: float | None
    elapsed_s: int
    # accounting or agent.
    peak_source: str | None = None
    # What its steps asked for, if they agree on a figure.
    frequency_mhz: int | None = None


class LateSizes(Struct):
    """The loans or memory caps that tasks were given while they waited."""

    tasks: int
    sizes_mib: list[int]
    # Of the latest decision.
    time: str
    memory: ResourceStory


class FrequencyStory(Struct):
    mode: str
    reason: str
    because: str
    # None is the nodes' usual one. The other two are shares of the energy and the run time at that.
    frequency_mhz: int | None
    expected_saving: float | None
    expected_slowdown: float | None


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
    reruns: int
    paused_s: int
    lent: bool
    planned_time_s: int | None
    late: LateSizes | None
    summary: list[str] = []
    # None while the energy mode is off.
    energy: FrequencyStory | None = None
