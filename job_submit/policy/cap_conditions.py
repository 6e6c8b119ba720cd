"""What a hard cap needs: someone to extend or rerun the job, and no recent sign of harm."""

from feature_store.request import Request
from feature_store.resource import MEMORY, TIME, Resource
from feature_store.units import HOUR
from job_submit.policy.choice import Case, Choice, Policy
from job_submit.policy.reasons import Reason
from job_submit.policy.traits import ASKS_REQUEUE
from trainer.model.forecast import Forecast

# The guardian needs time to see a job before it can restore it.
RESERVATION_MARGIN_S = HOUR


def cap_is_unsafe(case: Case) -> Choice | None:
    reason = _cap_barred(case.resource, case.request, case.asked, case.forecast, case.policy)
    return Choice(reason) if reason else None


def _cap_barred(
    resource: Resource, request: Request, asked: float, forecast: Forecast, policy: Policy
) -> Reason | None:
    settings, site = policy.settings, policy.site
    needs_rescuers = settings.require_guardian and settings.mode == "enforce"
    if not settings.of(resource).cap:
        return Reason.SWITCHED_OFF
    if resource is MEMORY and (reason := rerun_barred(request, policy)):
        return reason
    # With the guardian dead a time cap kills too, and only a rerun saves the job.
    if Reason.NO_REQUEUE in request.traits and settings.exempt.no_requeue:
        return Reason.NO_REQUEUE
    if forecast.past[resource].unmeasured and not policy.brief_runs:
        return Reason.UNMEASURED
    # A retry with more memory keeps its time as well.
    if any(policy.outgrown[each] or forecast.past[each].retry for each in {MEMORY, resource}):
        return Reason.RETRY
    if policy.backed_off:
        return Reason.BACKED_OFF
    if resource is MEMORY and forecast.past[MEMORY].last_end < policy.wave_at:
        return Reason.WAVE_OF_KILLS
    if site.ingest_stale:
        return Reason.STALE_INGEST
    if needs_rescuers and not site.guardian_alive:
        return Reason.NO_GUARDIAN
    if needs_rescuers and not site.epilog_installed:
        return Reason.NO_EPILOG
    if site.updates_refused:
        return Reason.UPDATES_REFUSED
    if resource is TIME and (reason := _extension_barred(request, asked, policy)):
        return reason
    return Reason.OVER_BUDGET if (policy.terms.kill, policy.terms.extension)[resource] is None else None


def rerun_barred(request: Request, policy: Policy) -> Reason | None:
    """A hard memory cap stands on a rerun, which cannot be made safe from outside the job."""
    if Reason.NO_REQUEUE in request.traits:
        return Reason.NO_REQUEUE
    if not (ASKS_REQUEUE in request.traits or policy.settings.assume_rerunnable):
        return Reason.NOT_RERUNNABLE
    if not policy.site.caps_kill:
        return Reason.SLURM_SETTINGS
    return next((trait for trait in (Reason.DEADLINE, Reason.UNCLEAR_ENDING) if trait in request.traits), None)


def _extension_barred(request: Request, asked: float, policy: Policy) -> Reason | None:
    site = policy.site
    if trait := next((trait for trait in (Reason.DEADLINE, Reason.LIMIT_MAIL) if trait in request.traits), None):
        return trait
    if site.reservation_in_s < asked + RESERVATION_MARGIN_S:
        return Reason.MAINTENANCE
    if site.extendable is not None and policy.time_caps_in_flight + request.at_once > site.extendable:
        return Reason.RATE_LIMIT
    return None
