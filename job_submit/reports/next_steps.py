"""What an admin can do about the waste that each reason left."""

from typing import NamedTuple

from feature_store.resource import MEMORY, TIME, Resource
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
    Reason.CAPPED: ("memory.lend", "set it to true and install the node plugin, since a loan needs less margin"),
    Reason.LENT: (None, "ask the owners to lower --mem, since a loan is at most a quarter of a node"),
    Reason.FITS: ("memory.max_killed", _WIDER_BUDGET),
    Reason.OVER_BUDGET: ("memory.max_killed", _WIDER_BUDGET),
    Reason.TOO_MUCH_AT_STAKE: ("memory.max_core_hours_lost", _WIDER_BUDGET),
    Reason.RAISED: ("memory.max_raise", "lower it, though more jobs will run out of memory"),
    Reason.NOT_RERUNNABLE: (
        "memory.lend",
        "set it to true and install the node plugin; or use --requeue or assume_rerunnable",
    ),
    Reason.NO_REQUEUE: (None, "install the node plugin, since a loan needs no rerun"),
    Reason.SPANS_NODES: (None, "ask the owners for --nodes=1 where one node is enough, or to lower --mem"),
    Reason.BURST: ("burst", "raise it"),
    Reason.BACKED_OFF: ("guardian.backoff", "shorten it"),
    Reason.WAVE_OF_KILLS: (None, "nothing: each family is capped again once one of its runs has ended"),
    Reason.LITTLE_HISTORY: ("min_history", "lower it"),
    Reason.CONTROL: ("control_share", "lower it, though waits will be less certain"),
    Reason.CONTROL_PERIOD: ("trial.period", "unset it once the trial has its answer"),
    Reason.MODE_OFF: ("mode", 'set it to "shadow" or "enforce"'),
    Reason.SWITCHED_OFF: ("memory.cap", "set it to true"),
    Reason.SCRIPT_MEMORY: ("exempt.script_memory", "set it to false in a rule; loans reach -Xmx without that"),
    Reason.WHOLE_NODE_MEMORY: (None, "ask the owners for a figure in place of --mem=0"),
    Reason.MEMORY_QUOTA: ("burst", "raise it, since these jobs can be capped only at submission"),
    Reason.NO_REQUEST: (None, "ask the owners for a figure, or give the partition a default"),
    Reason.OVER_SITE_LIMIT: (None, "ask the owners to keep within the site's limits"),
    Reason.AT_SITE_LIMIT: ("memory.max_raise", "raise it, unless a limit of Slurm's is what stops the raise"),
    Reason.RETRY: (None, "nothing: a larger retry keeps its request, for safety"),
    Reason.REBUILT_FROM_MARKER: (None, "run slurmfit doctor, since these decisions did not reach the store"),
    Reason.MEMORY_PER_GPU: (None, "ask the owners to lower --mem-per-gpu"),
    Reason.OPT_OUT: ("exempt.opt_out", "set it to false, or ask the owners to opt in"),
    Reason.UNMEASURED: ("ingest.sample_interval", "shorten it, with Slurm's JobAcctGatherFrequency, or run the agent"),
    Reason.STALE_INGEST: (None, "enable slurmfit-ingest.timer"),
    Reason.NO_MODEL: (None, "run slurmfit train, once there is history"),
    Reason.NO_GUARDIAN: (None, "start slurmfit-guard.service"),
    Reason.NO_EPILOG: (None, "install slurmfit-epilog as EpilogSlurmctld"),
    Reason.SLURM_SETTINGS: (None, "run slurmfit doctor, which says what to change in Slurm"),
    Reason.UPDATES_REFUSED: (None, "run slurmfit doctor, which tries the update"),
    Reason.UNCLEAR_ENDING: (None, "ask the owners to lower --mem"),
    Reason.DEADLINE: (None, "ask the owners to lower --mem"),
    Reason.SITE_MEMORY: (None, "lower the floor in the site's job_submit.lua"),
    Reason.SITE_TIME: (None, "lower the floor in the site's job_submit.lua"),
    Reason.FEDERATED: (None, "nothing: slurmfit changes no job on a federated cluster"),
    Reason.PAUSED: (None, "run slurmfit resume"),
    Reason.LIMITS_UNKNOWN: (None, "run slurmfit doctor"),
    Reason.NOT_SCHEDULED: (None, "use CR_Core_Memory in Slurm's SelectTypeParameters"),
    Reason.SAVES_ENERGY: ("energy.max_slowdown", "raise it, though runs will take longer"),
    Reason.TOP_FREQUENCY: (None, "run slurmfit train, which says what each partition lacks"),
    Reason.SHARES_NODES: (None, "nothing: a frequency would also slow the node's other jobs"),
    Reason.OWN_FREQUENCY: (None, "nothing: slurmfit learns from these runs"),
    Reason.TOO_SLOW: (None, "ask the owners to raise --time"),
    Reason.NO_ROOM_TO_EXTEND: (None, "ask the owners to lower --time"),
    Reason.CANNOT_SET_FREQUENCY: (None, "add UserSpace to CpuFreqGovernors, and run slurmfit hook install"),
    Reason.NO_TASK_PROLOG: (None, "install slurmfit-task-prolog as TaskProlog"),
    UNDECIDED: (None, "these jobs came before the hook, or it had no answer; run slurmfit doctor"),
    RESTORED: (None, "these jobs got their own request back; slurmfit explain says why"),
}
_MORE_OVERRUNS = ("time.max_extended", "raise it, though more jobs will outrun their estimate")
# Where a reason for a job's time calls for something else.
_BY_TIME_REASON: dict[str, tuple[str | None, str]] = {
    **dict.fromkeys((Reason.CAPPED, Reason.PLANNED, Reason.FITS, Reason.OVER_BUDGET), _MORE_OVERRUNS),
    **dict.fromkeys(
        (Reason.SIGNAL, Reason.NO_REQUEUE, Reason.LIMIT_MAIL),
        ("time.soft", "set it to true, with Slurm's time_min_as_soft_limit"),
    ),
    Reason.RAISED: ("time.max_raise", "lower it, though more jobs will time out"),
    Reason.AT_SITE_LIMIT: ("time.max_raise", _BY_REASON[Reason.AT_SITE_LIMIT][1]),
    Reason.SWITCHED_OFF: ("time.cap", "set it to true"),
    Reason.READS_END_TIME: ("exempt.reads_end_time", "set it to false in a rule for jobs that may stop early"),
    Reason.OWN_TIME_MIN: (None, "ask the owners to lower --time-min, which the scheduler plans with"),
    Reason.DEADLINE: (None, "ask the owners to lower --time, which --deadline is judged by"),
    Reason.TIME_QUOTA: (None, "ask the owners to lower --time, which counts against their allocation"),
    Reason.MAINTENANCE: (None, "nothing: this ends with the reservation"),
    Reason.RATE_LIMIT: (None, "run slurmfit doctor, which says what to set in SlurmctldParameters"),
}


def next_step(reason: str, resource: Resource = MEMORY, lending: bool = False) -> NextStep:
    if resource is TIME and reason in _BY_TIME_REASON:
        return NextStep(*_BY_TIME_REASON[reason])
    if lending and reason == Reason.CAPPED:
        return NextStep("memory.max_killed", "raise it, and see that slurmfit doctor finds every node able to lend")
    if lending and reason == Reason.NOT_RERUNNABLE:
        return NextStep("assume_rerunnable", "set it for jobs that may safely run twice, or install the node plugin")
    if step := _BY_REASON.get(reason) or _BY_TIME_REASON.get(reason):
        return NextStep(*step)
    if reason in Exempt.__struct_fields__:
        return NextStep(f"exempt.{reason}", "set it to false in a rule for jobs that can have a loan or be rerun")
    words = {each.value: each.words for each in Reason}
    return NextStep(None, f"nothing: {words.get(reason, 'the reason is from another release')}")
