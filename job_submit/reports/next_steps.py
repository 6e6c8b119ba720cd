"""What an admin can do about the waste that each reason left."""

from typing import NamedTuple

from job_submit.config.settings import Exempt
from job_submit.policy.reasons import Reason

# Reports add these to the reasons that a decision can give.
UNDECIDED, RESTORED = "no_decision", "restored"


class NextStep(NamedTuple):
    # A key of slurmfit.toml, or None where no key would reach these jobs.
    setting: str | None
    advice: str


_WIDER_BUDGET = "raise it; slurmfit tune shows the gain"
_BY_REASON: dict[str, tuple[str | None, str]] = {
    Reason.CAPPED: ("memory.lend", "set it to true, since a loan needs less margin than a cap"),
    "lent": ("memory.max_killed", _WIDER_BUDGET),
    Reason.FITS: ("memory.max_killed", _WIDER_BUDGET),
    Reason.OVER_BUDGET: ("memory.max_killed", _WIDER_BUDGET),
    Reason.TOO_MUCH_AT_STAKE: ("memory.max_core_hours_lost", _WIDER_BUDGET),
    Reason.RAISED: ("memory.max_raise", "lower it, though more jobs will run out of memory"),
    Reason.BURST: ("burst", "raise it"),
    Reason.BACKED_OFF: ("guardian.backoff", "shorten it"),
    Reason.LITTLE_HISTORY: ("min_history", "lower it"),
    Reason.CONTROL: ("control_share", "lower it, though waits will be less certain"),
    Reason.MODE_OFF: ("mode", 'set it to "shadow" or "enforce"'),
    Reason.SWITCHED_OFF: ("memory.cap", "set it to true"),
    Reason.SCRIPT_MEMORY: ("exempt.script_memory", "set it to false in a rule; loans reach -Xmx without that"),
    Reason.MEMORY_PER_GPU: (None, "ask the owners to lower --mem-per-gpu"),
    Reason.OPT_OUT: ("exempt.opt_out", "set it to false, or ask the owners to opt in"),
    Reason.UNMEASURED: ("ingest.sample_interval", "shorten it, along with Slurm's JobAcctGatherFrequency"),
    Reason.STALE_INGEST: (None, "enable slurmfit-ingest.timer"),
    Reason.NO_MODEL: (None, "run slurmfit train, once there is history"),
    Reason.NO_GUARDIAN: (None, "start slurmfit-guard.service"),
    Reason.NO_EPILOG: (None, "install slurmfit-epilog as EpilogSlurmctld"),
    Reason.PAUSED: (None, "run slurmfit resume"),
    Reason.LIMITS_UNKNOWN: (None, "run slurmfit doctor"),
    Reason.NOT_SCHEDULED: (None, "use CR_Core_Memory in Slurm's SelectTypeParameters"),
    UNDECIDED: (None, "these jobs came before the hook, or it had no answer; run slurmfit doctor"),
    RESTORED: (None, "these jobs got their own request back; slurmfit explain says why"),
}


def next_step(reason: str) -> NextStep:
    if reason in _BY_REASON:
        return NextStep(*_BY_REASON[reason])
    if reason in Exempt.__struct_fields__:
        return NextStep(f"exempt.{reason}", "set it to false in a rule for the jobs that can bear a kill")
    words = {each.value: each.words for each in Reason}
    return NextStep(None, f"nothing: {words.get(reason, 'the reason is from another release')}")
