"""Traits are words that say what kind of job a request is. Most are reasons, and come from the hook."""

from feature_store.units import DAY

# A family keeps a trait from its command line until it has run for this long without it. Idle time proves nothing.
TRAIT_LASTS_S = 14 * DAY
# A trait of jobs whose owner gave --requeue, and so has said that they may run twice.
ASKS_REQUEUE = "asks_requeue"
# A trait of waiting jobs that were found fit for a loan at their submission. Nobody has said that they may run twice.
AWAITS_LOAN = "awaits_loan"


def traits_of_name(name: str) -> set[str]:
    """What a job's name tells, which a replay can see as well."""
    if name.lower().startswith(("sys/dashboard/", "ondemand/", "ood-", "ood_")):
        return {"ondemand"}
    if name.lower().startswith(("spawner-jupyterhub", "jupyterhub")):
        return {"interactive"}
    return {"workflow"} if name.startswith(("nf-", "snakejob.", "cromwell_", "toil_", "parsl.")) else set()
