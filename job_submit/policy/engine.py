"""The one engine. It holds the caps in flight, the budget's spending and the families that are left alone, and decides.

The server, in either mode, and the replay only tell it of submissions and endings. It has no files, SQL or clock.
"""

from feature_store.slurm.limits import Allowance
from job_submit.config.settings import JobSettings, Settings
from job_submit.policy.attempts import Attempts
from job_submit.policy.budget import PriceList
from job_submit.policy.decide import Decision, Policy, Site, decide
from job_submit.policy.in_flight import CapsInFlight, Queued, QueueListed
from job_submit.policy.outcomes import Ending, Outcomes
from job_submit.policy.pricing import Prices
from job_submit.policy.reasons import Reason
from job_submit.policy.request import Request
from trainer.model.forecast import Forecast

# Everything that the engine can be told, apart from a submission.
Update = Ending | Queued | QueueListed | Outcomes | PriceList


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.outcomes = Outcomes()
        self.in_flight = CapsInFlight()
        self._attempts = Attempts()
        self._price_list = PriceList()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._prices: Prices | None = None

    def submit(
        self,
        request: Request,
        expected: Forecast,
        *,
        token: str,
        now: float,
        settings: JobSettings,
        site: Site,
        allowance: Allowance | None,
        in_control_group: bool = False,
    ) -> Decision:
        job, harmed_at = request.submission, self.outcomes.harmed_at.get(request.family)
        self._prices = self._prices or self._price_list.prices(self.outcomes.spent, self._settings)
        policy = Policy(
            settings=settings,
            site=site,
            allowance=allowance,
            prices=self._prices,
            caps_in_flight=self.in_flight.of_family(job.family),
            outgrown=self._attempts.outgrown(job, expected, now),
            backed_off=harmed_at is not None and now < harmed_at + self._settings.guardian.backoff,
            in_control_group=in_control_group,
        )
        decision = decide(request, expected, policy)
        self._attempts.add(job, expected, now)
        if any(capped := [choice.reason is Reason.CAPPED for choice in decision]):
            self.in_flight.add(token, job.family, now, request.tasks, capped, in_shadow=settings.mode == "shadow")
        return decision

    def update(self, news: Update) -> None:
        match news:
            case Queued():
                return self.in_flight.observe(news)
            case QueueListed():
                return self.in_flight.forget_unseen(news.time)
            case Ending():
                self.in_flight.end(news.token, news.job_id)
                self.outcomes.add(news)
            case Outcomes():
                # They were summed from the store, which may not have heard of the latest harm.
                self.outcomes, harmed_at = news, self.outcomes.harmed_at
                for family, time in harmed_at.items():
                    news.note_harm(family, time)
            case PriceList():
                self._price_list = news
        self._prices = None
