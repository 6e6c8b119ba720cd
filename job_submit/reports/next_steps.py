"""What would free the waste that each reason left. A reason for which nothing would has no entry."""

from typing import NamedTuple

from feature_store.resource import MEMORY, TIME, Resource
from job_submit.policy.reasons import Reason

# Reports add these to the reasons that a decision can give.
UNDECIDED, RESTORED, IN_SHADOW, WHOLE_NODES = "no_decision", "restored", "in_shadow", "whole_nodes"
_WORDS = {reason.value: reason.words for reason in Reason} | {
    UNDECIDED: "it came before the hook, or the hook got no answer",
    RESTORED: "it got its own request back before it ran",
    IN_SHADOW: "the mode was shadow",
    WHOLE_NODES: "no other job could have used its memory",
}


class NextStep(NamedTuple):
    # The key of slurmfit.toml that the advice names.
    setting: str | None
    advice: str


_DOCTOR = NextStep(None, "Run slurmfit doctor, which says what to mend.")
_LEND = NextStep("memory.lend", "Install the node package, with memory.lend left true, so that these jobs get loans.")
_TUNE = NextStep("memory.max_killed", "Run slurmfit tune to see what a larger memory.max_killed would free.")
_SOFT = NextStep("time.soft", "Turn on Slurm's time_min_as_soft_limit, with time.soft left true.")
# States of the site, which may be over by now.
_FOR_BOTH = {
    Reason.MODE_OFF: NextStep("mode", 'Set mode to "enforce" for these jobs.'),
    Reason.PAUSED: NextStep(None, "Run slurmfit resume."),
    Reason.CONTROL: NextStep("control_share", "Lower control_share, which makes the figure for waits less certain."),
    Reason.CONTROL_PERIOD: NextStep("trial.period", "Unset trial.period once the trial has its answer."),
    Reason.NO_MODEL: NextStep(None, "Run slurmfit train."),
    **dict.fromkeys((Reason.STALE_INGEST, Reason.NO_GUARDIAN, Reason.NO_EPILOG, Reason.RATE_LIMIT), _DOCTOR),
    **dict.fromkeys((Reason.UPDATES_REFUSED, Reason.LIMITS_UNKNOWN), _DOCTOR),
}
# Only a hard cap has these, so a loan would reach their jobs.
_OF_HARD_CAPS = (
    *(Reason.CAPPED, Reason.NOT_RERUNNABLE, Reason.NO_REQUEUE, Reason.UNCLEAR_ENDING, Reason.SLURM_SETTINGS),
    *(Reason.BURST, Reason.BACKED_OFF, Reason.TOO_MUCH_AT_STAKE, Reason.UNMEASURED, Reason.SCRIPT_MEMORY),
)
_STEPS = {
    MEMORY: _FOR_BOTH
    | dict.fromkeys(_OF_HARD_CAPS, _LEND)
    | dict.fromkeys(
        (Reason.OPT_OUT, Reason.INTERACTIVE, Reason.ONDEMAND, Reason.RECURRING, Reason.SPANS_NODES, Reason.DEADLINE),
        NextStep(None, "Ask the owners to lower --mem; slurmfit digest mails them the figure."),
    )
    | {
        Reason.OVER_BUDGET: _TUNE,
        Reason.SWITCHED_OFF: NextStep("memory.cap", "Set memory.cap to true."),
        Reason.WHOLE_NODE_MEMORY: NextStep(None, "Ask the owners for a figure in place of --mem=0."),
        Reason.MEMORY_PER_GPU: NextStep(None, "Ask the owners to lower --mem-per-gpu."),
    },
    TIME: _FOR_BOTH
    | dict.fromkeys((Reason.SIGNAL, Reason.NO_REQUEUE, Reason.LIMIT_MAIL, Reason.BURST), _SOFT)
    | dict.fromkeys(
        (Reason.OPT_OUT, Reason.READS_END_TIME, Reason.DEADLINE, Reason.TIME_QUOTA),
        NextStep(None, "Ask the owners to lower --time."),
    )
    | {
        Reason.OVER_BUDGET: NextStep("time.max_extended", "Raise time.max_extended, so that more jobs may overrun."),
        Reason.SWITCHED_OFF: NextStep("time.cap", "Set time.cap to true."),
        Reason.OWN_TIME_MIN: NextStep(None, "Ask the owners to lower --time-min."),
    },
}


def next_step(reason: str, resource: Resource, is_recent: bool = True) -> NextStep:
    steps = {} if reason in _FOR_BOTH and not is_recent else _STEPS[resource]
    return next((step for each, step in steps.items() if each == reason), NextStep(None, ""))


def words_for(reason: str) -> str:
    return _WORDS.get(reason, f"{reason}, from another release")
