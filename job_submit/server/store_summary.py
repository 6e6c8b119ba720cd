"""What the server needs from the store, apart from features and the model. With it, it can start without the store."""

from msgspec import Struct

from job_submit.state.pauses import Pause
from trainer.energy.plans import Plans


class StoreSummary(Struct, frozen=True, kw_only=True):
    cluster: str = ""
    ingested_at: float = 0
    model_checked_at: float = 0
    pause: Pause = Pause()
    # How many of each kind of event fell in the budget's window.
    events: dict[str, int] = {}
    families_by_trait: dict[str, frozenset[int]] = {}
    frequency_plans: Plans = {}
