"""All that the background process tells the server. With it, the server can start while Slurm or the store is down."""

import msgspec
from msgspec import Struct, field
from msgspec.structs import fields, replace

from feature_store.slurm.limits import SiteLimits
from job_submit.policy.in_flight import QueueListing
from job_submit.policy.outcomes import Outcomes
from job_submit.policy.size_classes import SizeClasses
from job_submit.state.directory import StateDir, Watched, replace_file
from job_submit.state.pauses import Pause
from trainer.energy.plans import Plans
from trainer.model.model import StoredModel


class StoreSummary(Struct, frozen=True, kw_only=True):
    cluster: str = ""
    ingested_at: float = 0
    model_checked_at: float = 0
    pause: Pause = Pause()
    # How many of each kind of event fell in the budget's window.
    events: dict[str, int] = {}
    families_by_trait: dict[str, frozenset[int]] = {}
    frequency_plans: Plans = {}
    size_classes: SizeClasses = SizeClasses()


class Round(Struct, frozen=True, kw_only=True):
    """The background process's latest look at the journal and the store."""

    began_at: float = 0
    store_up: bool = False
    updates_refused: bool = False


class Snapshot(Struct, frozen=True, kw_only=True):
    """Each part is a file, named by StateDir, so that a large one is not read again when a small one changes."""

    # First, since it is written last: the other parts are then at least as new as it says.
    last_round: Round = Round()
    model: StoredModel | None = None
    limits: SiteLimits | None = None
    store_summary: StoreSummary = StoreSummary()
    outcomes: Outcomes = field(default_factory=Outcomes)
    queue: QueueListing = QueueListing(time=0, submissions=[])
    # The token and the id of each capped job whose end the latest ingest showed.
    ended: list[tuple[str, str]] = []


class SnapshotFiles:
    def __init__(self, state: StateDir) -> None:
        self._paths = {part.name: getattr(state, part.name) for part in fields(Snapshot)}
        self._files = {part.name: Watched(self._paths[part.name], part.type) for part in fields(Snapshot)}
        self._snapshot, self._written = Snapshot(), dict[str, bytes]()

    def read(self) -> Snapshot:
        """A part that has not changed is the same object as before."""
        changed = {name: file.value for name, file in self._files.items() if file.refresh() and file.value is not None}
        self._snapshot = replace(self._snapshot, **changed)
        return self._snapshot

    def write(self, **parts: object) -> None:
        """Raises OSError."""
        for name, value in parts.items():
            content = msgspec.json.encode(value)
            if content != self._written.get(name) or not self._paths[name].exists():
                replace_file(self._paths[name], content)
                self._written[name] = content
