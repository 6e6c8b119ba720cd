"""What the courier has learnt from the store, for the server. With it, both can start without the store."""

from msgspec import Struct, field

from job_submit.bulletins import Pause
from job_submit.policy.budget import Spending
from job_submit.policy.pricing import Prices


class Briefing(Struct, frozen=True):
    cluster: str = ""
    prices: Prices = Prices()
    # The three budgets for which the prices were set.
    budget: tuple[float, ...] = ()
    spending: Spending = field(default_factory=Spending)
    ingested_at: float = 0
    model_checked_at: float = 0
    pause: Pause = Pause()
    # How many of each kind of event fell in the budget's window.
    events: dict[str, int] = {}
    harmed_at: dict[int, float] = {}
    families_by_trait: dict[str, frozenset[int]] = {}
