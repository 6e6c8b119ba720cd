"""The one engine. It holds the caps in flight, the budget's spending and the families that are left alone, and decides.

The server, in either mode, and the replay only tell it of submissions and endings. It has no files, SQL or clock.
"""

from math import inf

from feature_store.request import Request
from feature_store.resource import MEMORY, TIME
from feature_store.slurm.limits import Allowance
from job_submit.config.settings import JobSettings, Settings
from job_submit.policy.attempts import Attempts
from job_submit.policy.budget import Terms, terms_for
from job_submit.policy.choice import Decision, Policy, Site
from job_submit.policy.decide import decide
from job_submit.policy.in_flight import CapsInFlight
from job_submit.policy.outcomes import Ending, Outcomes
from job_submit.policy.reasons import Reason
from job_submit.policy.size_classes import SizeClasses
from trainer.energy.plans import FrequencyPlan
from trainer.model.forecast import Forecast


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.outcomes = Outcomes()
        self.in_flight = CapsInFlight()
        self._attempts = Attempts()
        self._size_classes = SizeClasses()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        # Terms change only when something is spent, and many jobs may be submitted in between.
        self._terms: dict[tuple[str, bool], Terms] = {}
        self._terms_follow = self.outcomes.spent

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
        frequency_plan: FrequencyPlan | None = None,
    ) -> Decision:
        policy = self.policy_for(request, expected, now, settings, site, allowance, in_control_group, frequency_plan)
        decision = decide(request, expected, policy)
        if not request.waiting:
            self._attempts.add(request, now)
        if Reason.CAPPED in (decision.memory.reason, decision.time.reason):
            self.in_flight.add(token, request, decision, now, in_shadow=settings.mode == "shadow")
        return decision

    def policy_for(
        self,
        request: Request,
        expected: Forecast,
        now: float,
        settings: JobSettings,
        site: Site,
        allowance: Allowance | None,
        in_control_group: bool = False,
        frequency_plan: FrequencyPlan | None = None,
    ) -> Policy:
        outcomes = self.outcomes
        backoff_ends = outcomes.harmed_at.get(request.family, -inf) + self._settings.guardian.backoff
        tries_limits = settings.mode == "enforce" and site.memory_enforced
        brief_runs = outcomes.brief_runs.get(request.family) if tries_limits else None
        return Policy(
            settings=settings,
            site=site,
            allowance=allowance,
            terms=self._terms_for(request.user, site.time_min_is_soft),
            size_classes_mib=self._size_classes.mib,
            caps_in_flight=[counts[request.family] for counts in self.in_flight.by_family],
            unproven_in_flight=self.in_flight.unproven_by_user[request.user],
            time_caps_in_flight=self.in_flight.totals[TIME],
            outgrown=(False, False) if request.waiting else self._attempts.outgrown(request, expected, now),
            backed_off=now < backoff_ends or now <= outcomes.need_unknown_until.get(request.family, -inf),
            wave_at=outcomes.wave_at,
            # The features count a kill as a measured run.
            brief_runs=brief_runs if brief_runs and expected.past[MEMORY].family_runs <= brief_runs.kills else None,
            too_low_mib=outcomes.too_low_mib(request.family),
            in_control_group=in_control_group,
            frequency_plan=frequency_plan,
        )

    def _terms_for(self, user: str, time_min_is_soft: bool) -> Terms:
        if self._terms_follow is not self.outcomes.spent:
            self._terms, self._terms_follow = {}, self.outcomes.spent
        if (user, time_min_is_soft) not in self._terms:
            self._terms[user, time_min_is_soft] = terms_for(user, self.outcomes, self._settings, time_min_is_soft)
        return self._terms[user, time_min_is_soft]

    def update(self, news: Ending | SizeClasses) -> None:
        if isinstance(news, Ending):
            self.in_flight.end(news.token, news.job_id)
            self.outcomes.add(news)
        else:
            self._size_classes = news
