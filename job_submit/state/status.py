"""What the processes on a controller tell each other through the state directory."""

from msgspec import Struct

from feature_store.units import DAY, MINUTE

LIMITS_REFRESH_S = MINUTE
LIMITS_VALID_S = DAY
LOAD_REFRESH_S, LOAD_VALID_S = MINUTE, 5 * MINUTE


class Heartbeat(Struct, frozen=True):
    # When the guardian last read the queue, and until when that counts as alive.
    time: float
    fresh_until: float
    acting: bool = True
    # How many time caps Slurm's rate limit lets it extend at once. None is any number.
    extendable: int | None = None
    # Jobs whose time limit a person changed.
    left_as_set: tuple[str, ...] = ()
    # By trait and family: when a queued job's command line last showed it.
    traits_seen_at: dict[str, dict[int, float]] = {}


class ServerStatus(Struct):
    time: float = 0
    # When it last read its configuration.
    loaded_at: float = 0
    policy: str = ""
    model: int | None = None
    feature_keys: int = 0
    # When the background process began the round that the server decides by. 0 until one has followed its start.
    synced_at: float = 0
    # Unfinished jobs with a memory cap.
    jobs_at_stake: int = 0
    most_in_one_family: int = 0
    journal_problem: str = ""
    bad_requests: int = 0
    # By "mode resource reason".
    decisions: dict[str, int] = {}
    latency_counts: list[int] = []
    latency_sum_s: float = 0


LATENCY_BOUNDS_S = (0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02)
