"""The words with which a replay opens: whether memory is what holds the cluster back."""

from collections.abc import Mapping

from feature_store.units import format_mib
from job_submit.config.settings import Settings
from job_submit.replay.bottleneck import SLIGHT, Bottleneck, Limit, PartitionFigures
from job_submit.replay.busy_periods import EXACT_PEAKS, MOST_NODES
from job_submit.replay.ways import HARD_CAP, LOAN
from job_submit.reports.headline import Figure, amount, figures
from job_submit.reports.summary import Overview
from job_submit.reports.tables import Table, without_lone_row

_LIMITS = {
    Limit.MEMORY: "memory",
    Limit.CPUS: "CPUs",
    Limit.GPUS: "GPUs",
    Limit.CPUS_OR_MEMORY: "CPUs or memory",
    Limit.OTHER: "not the nodes",
    Limit.NONE: "nothing",
}
_CAUSES = {
    Limit.CPUS: "its CPUs are, with {busy:.0%} of them busy while jobs waited",
    Limit.GPUS: "its GPUs are, since nearly all were in use while jobs waited",
    Limit.OTHER: (
        "while jobs waited, {idle:.0%} of its CPUs were idle with memory to spare, which points to limits on users, "
        "dependencies, reservations or jobs too wide for the gaps"
    ),
    Limit.NONE: "its jobs hardly waited, so it has room to spare",
}
_WAYS = {LOAN: "loans", HARD_CAP: "hard caps", EXACT_PEAKS: "exact peaks"}
_GIVE_SIZES = "For the true sizes, give --nodes the output of `scontrol show nodes`."


def answer(found: Bottleneck | None) -> str:
    if not found:
        return "Whether memory holds this cluster back is unknown, since the history shows no memory booked on a node."
    partitions = found.partitions
    held = {name: each for name, each in partitions.items() if each.limit is Limit.MEMORY}
    name, largest = next(iter(partitions.items()))
    about = held or {name: largest}
    if held:
        stranded = min(found.stranded_core_hours, sum(each.stranded_core_hours for each in held.values()))
        subject = "this cluster" if held == partitions else f"partition{'s' * (len(held) > 1)} {', '.join(held)}"
        text = f"Memory is what holds {subject} back: it stranded {amount(stranded)} core-hours while jobs waited"
        text += _gain(held)
    elif largest.limit is Limit.CPUS_OR_MEMORY:
        text = "Either CPUs or memory hold this cluster back: while jobs waited, both were near the most ever in use."
    else:
        cause = _CAUSES[largest.limit].format(
            busy=largest.share_busy, idle=max(0, 1 - largest.share_busy - largest.share_stranded)
        )
        where = f"in its largest partition, {name}, " if len(partitions) > 1 else ""
        text = f"Memory is not what holds this cluster back: {where}{cause}."
    return text + " That rests on guessed node sizes." * any(each.guessed_nodes for each in about.values())


def _gain(held: Mapping[str, PartitionFigures]) -> str:
    def worth(way: str) -> float:
        return sum(each.nodes_worth.get(way, 0) for each in held.values())

    nodes = sum(each.own_nodes for each in held.values())
    if not any(LOAN in each.more_work for each in held.values()):
        return ". What loans would gain is unknown, since no job that had one was measured."
    if worth(EXACT_PEAKS) < SLIGHT * nodes:
        return ", but its jobs use what they book, so fitting their requests would gain little."
    gain = f"{max(0, worth(LOAN)) / nodes:.0%} more work in busy periods"
    return f", and loans would give {gain}, which is worth {amount(max(0, worth(LOAN)))} more nodes."


def opening_figures(summary: Overview, settings: Settings) -> list[Figure]:
    """Where memory holds a replayed cluster back, the work to be gained comes first."""
    shown = figures(summary.headline, summary.work, settings)
    partitions = summary.bottleneck.partitions.values() if summary.bottleneck else ()
    if held := [each for each in partitions if each.limit is Limit.MEMORY and LOAN in each.more_work]:
        nodes = sum(each.own_nodes for each in held)
        loans, caps, exact = (sum(each.nodes_worth.get(way, 0) for each in held) / nodes for way in _WAYS)
        detail = (
            "That is with loans, in busy periods, where memory is the limit. "
            f"Hard caps would give {caps:+.0%}, and exact peaks {exact:+.0%}."
        )
        shown[0] = Figure("Work that would be gained", f"{loans:+.0%}", detail)
    return shown


def answer_tables(found: Bottleneck | None) -> list[Table]:
    return list(map(without_lone_row, (_partitions_table(found), _more_work_table(found.partitions)))) if found else []


def _partitions_table(found: Bottleneck) -> Table:
    header = (
        "partition",
        "limit",
        "nodes",
        "usual node",
        "time with a queue",
        "busy",
        "stranded",
        "core-hours stranded",
    )
    rows = [
        (
            name or "(none)",
            _LIMITS[each.limit],
            f"{each.nodes:,}",
            f"{each.node_cpus} CPUs, {format_mib(each.node_mib)}{', guessed' * (each.guessed_nodes > 0)}",
            f"{each.share_waiting:.0%}",
            f"{each.share_busy:.0%}",
            f"{each.share_stranded:.0%}",
            amount(each.stranded_core_hours),
        )
        for name, each in found.partitions.items()
    ]
    notes = ["Busy and stranded are shares of its CPUs while jobs waited. A stranded CPU is idle for want of memory."]
    if found.runs_placed:
        notes.append(f"The history has no NodeList, so the nodes of its latest {found.runs_placed:,} runs are a guess.")
    if any(each.guessed_nodes for each in found.partitions.values()):
        notes.append(f"Guessed sizes are the most ever in use, which can hide stranded CPUs. {_GIVE_SIZES}")
    return Table("What holds each partition back", header, rows, " ".join(notes))


def _more_work_table(partitions: Mapping[str, PartitionFigures]) -> Table:
    def cell(each: PartitionFigures, way: str) -> str:
        if way not in each.more_work:
            return "unknown"
        return f"{round(100 * each.more_work[way]):+d}% ({round(each.nodes_worth[way], 1) + 0:+,.1f} nodes)"

    rows = [
        (name or "(none)", *(cell(each, way) for way in _WAYS)) for name, each in partitions.items() if each.more_work
    ]
    note = (
        f"A sample of each partition's jobs from busy periods is queued at once on up to {MOST_NODES} of its nodes. "
        "The gain is real only for as long as jobs wait for the nodes."
    )
    header = ("partition", *(f"with {name}" for name in _WAYS.values()))
    return Table("More work with a full queue", header, rows, note if rows else "")
