"""Every reason that a decision can give. The codes are public; the words are what `explain` prints."""

from enum import StrEnum

from feature_store.journal.records import REBUILT


class Reason(StrEnum):
    words: str

    def __new__(cls, code: str, words: str = "") -> "Reason":
        reason = str.__new__(cls, code)
        reason._value_, reason.words = code, words
        return reason

    CAPPED = "capped", "similar jobs used far less, and the risk fits the budget"
    LENT = "lent", "similar jobs used far less, so Slurm books less and the node lends the rest"
    PLANNED = "planned", "similar jobs ended far sooner, so the scheduler plans with less, and the job keeps its limit"
    RAISED = "raised", "similar jobs needed more than this request"
    FITS = "fits", "no other limit is worth its risk"

    MODE_OFF = "mode_off", "the mode is off"
    PAUSED = "paused", "an admin ran slurmfit pause"
    SWITCHED_OFF = "switched_off", "the policy does not cap this resource"
    CONTROL = "control_group", "the job was drawn into the control group"
    CONTROL_PERIOD = "control_period", "a trial drew this period to be left alone"

    OPT_OUT = "opt_out", "its owner opted out"
    INTERACTIVE = "interactive", "interactive work can be neither paused nor rerun"
    ONDEMAND = "ondemand", "it is an Open OnDemand session"
    RECURRING = "recurring", "it is a scrontab entry"
    HETEROGENEOUS = "heterogeneous", "it is a heterogeneous job"
    RESERVATION = "reservation", "it runs in a reservation"
    WHOLE_NODE_MEMORY = "whole_node_memory", "it asks for all of a node's memory"
    EXCLUSIVE = "exclusive", "it takes whole nodes"
    MEMORY_PER_GPU = "memory_per_gpu", "its memory is set per GPU"
    SCRIPT_MEMORY = "script_memory", "its script has a memory figure or a program that sizes itself, or is too long"
    SITE_MEMORY = "site_memory", "the site's job_submit.lua raised its memory to this"
    SITE_TIME = "site_time", "the site's job_submit.lua raised its time limit to this"
    SPANS_NODES = "spans_nodes", "it may run on several nodes, where jobs with loans could wait for each other"
    SIGNAL = "signal", "it or its family uses --signal or catches signals, and one would follow a changed limit"
    READS_END_TIME = "reads_end_time", "its script reads SLURM_JOB_END_TIME, which would show an earlier end"
    OWN_TIME_MIN = "own_time_min", "its owner gave --time-min, which the scheduler already plans with"
    NO_REQUEUE = "no_requeue", "Slurm would not rerun it after a kill"
    NOT_RERUNNABLE = "not_rerunnable", "only a hard cap was possible, and nobody has said that the job may be rerun"
    UNCLEAR_ENDING = "unclear_ending", "the epilog could not tell whether it failed, was cancelled or ended well"
    DEADLINE = "deadline", "it or its family uses --deadline, which a pause, a rerun or a changed time could miss"
    LIMIT_MAIL = "limit_mail", "it asks for mail at a share of its time limit, which would follow a cap"

    FEDERATED = "federated", "another cluster of the federation may run it, where nothing would guard a lower request"
    LIMITS_UNKNOWN = "limits_unknown", "the site's limits for this job are not known"
    OVER_SITE_LIMIT = "over_site_limit", "the request is outside a site limit, which a change must not get round"
    AT_SITE_LIMIT = "at_site_limit", "it needs more, but a site limit or max_raise leaves no room"
    TIME_QUOTA = "time_quota", "Slurm checks its time limit against an allocation"
    MEMORY_QUOTA = "memory_quota", "Slurm would free it from a site limit on memory if it were changed while it waits"
    NOT_SCHEDULED = "not_scheduled", "this cluster does not schedule memory"
    NO_REQUEST = "no_request", "the request is unlimited or unknown"
    MAINTENANCE = "maintenance", "a lower time could carry it into a reservation"
    SLURM_SETTINGS = "slurm_settings", "under Slurm's settings, a job that outgrew a cap would not be stopped and rerun"

    NO_MODEL = "no_model", "no model has been trained for this resource"
    LITTLE_HISTORY = "little_history", "its owner has too few finished jobs"
    UNMEASURED = "unmeasured", "accounting has no trustworthy peak for its family, and no lower limit can be tried"
    RETRY = "retry", "it asks for more than an attempt that may just have failed"
    BURST = "burst", "enough capped jobs of its family or its owner are still to be seen to hold"
    TOO_MUCH_AT_STAKE = (
        "too_much_at_stake",
        "the cap is unproven, and this job alone could spend much of the budget of core-hours",
    )
    BACKED_OFF = "backed_off", "its family was recently harmed by a cap"
    WAVE_OF_KILLS = "wave_of_kills", "caps killed several users' jobs in a row, and its family has not run since"
    OVER_BUDGET = "over_budget", "the risk budget is overspent, and no cap is safe enough for that"
    STALE_INGEST = "stale_ingest", "ingest has not run for too long"
    NO_GUARDIAN = "no_guardian", "the guardian is not running"
    UPDATES_REFUSED = "updates_refused", "Slurm keeps refusing the updates that extensions and reruns need"
    RATE_LIMIT = "rate_limit", "as many jobs have time caps as Slurm's rate limit lets the guardian extend"
    NO_EPILOG = "no_epilog", "slurmfit-epilog is not installed as EpilogSlurmctld"

    SAVES_ENERGY = (
        "saves_energy",
        "its family's counters show that a lower frequency saves energy and costs little time",
    )
    TOP_FREQUENCY = "top_frequency", "no lower frequency is known to save energy for its family in this partition"
    SHARES_NODES = "shares_nodes", "it does not take whole nodes"
    OWN_FREQUENCY = "own_frequency", "its owner chose a frequency"
    TOO_SLOW = "too_slow", "a slower run might not fit its time limit"
    NO_ROOM_TO_EXTEND = "no_room_to_extend", "a site limit leaves no room to make up for a slower run"
    CANNOT_SET_FREQUENCY = "cannot_set_frequency", "CpuFreqGovernors lacks UserSpace"
    NO_TASK_PROLOG = "no_task_prolog", "slurmfit-task-prolog is not installed as TaskProlog"

    REBUILT_FROM_MARKER = REBUILT, "the full record was lost, so this was rebuilt from the job's marker"


def reasons_reference() -> str:
    lines = ["", "## Reasons", "", "An exemption has a switch of the same name under `[exempt]`.", ""]
    lines += ["| Reason | Given because |", "| --- | --- |", *(f"| `{each}` | {each.words} |" for each in Reason)]
    return "\n".join(lines) + "\n"
