"""The words with which a replay opens: whether memory is what holds the cluster back."""

from collections.abc import Mapping
from typing import NamedTuple

from feature_store.units import format_mib
from job_submit.config.settings import Settings
from job_submit.replay.bottleneck import SLIGHT, Bottleneck, Limit, PartitionFigures
from job_submit.replay.busy_periods import EXACT_PEAKS
from job_submit.replay.ways import HARD_CAP, LOAN
from job_submit.reports.headline import Figure, amount, figures
from job_submit.reports.summary import Overview
from job_submit.reports.tables import Table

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


class _Gain(NamedTuple):
    share: float
    nodes: float

    def __str__(self) -> str:
        return f"{round(100 * self.share):+d}% ({round(self.nodes, 1) + 0:+,.1f} nodes)"


def answer(found: Bottleneck | None) -> str:
    if not found:
        return "Whether memory holds this cluster back is unknown, since the history shows no memory booked on a node."
    partitions = found.partitions
    held = _held_by_memory(found)
    name, largest = next(iter(partitions.items()))
    if held:
        stranded = min(found.stranded_core_hours, sum(each.stranded_core_hours for each in held.values()))
        subject = "this cluster" if held == partitions else f"partition{'s' * (len(held) > 1)} {', '.join(held)}"
        text = f"Memory is what holds {subject} back: it stranded {amount(stranded)} core-hours while jobs waited"
        text += _gain_words(held)
    elif largest.limit is Limit.CPUS_OR_MEMORY:
        text = "Either CPUs or memory hold this cluster back: while jobs waited, both were near the most ever in use."
    else:
        cause = _CAUSES[largest.limit].format(
            busy=largest.share_busy, idle=max(0, 1 - largest.share_busy - largest.share_stranded)
        )
        where = f"in its largest partition, {name}, " if len(partitions) > 1 else ""
        what = "the main thing that" if largest.limit is Limit.OTHER and largest.share_stranded >= SLIGHT else "what"
        text = f"Memory is not {what} holds this cluster back: {where}{cause}."
    if any(each.guessed_nodes for each in answered_for(found).values()):
        return f"{text} That rests on guessed node sizes."
    return text + " That rests on a guess of where each job ran." * (found.runs_placed > 0)


def answered_for(found: Bottleneck) -> dict[str, PartitionFigures]:
    """The partitions that memory holds back, or else the largest."""
    return _held_by_memory(found) or dict(list(found.partitions.items())[:1])


def _held_by_memory(found: Bottleneck) -> dict[str, PartitionFigures]:
    return {name: each for name, each in found.partitions.items() if each.limit is Limit.MEMORY}


def _gains(held: Mapping[str, PartitionFigures]) -> dict[str, _Gain]:
    """By each way whose gain is known, for these partitions together."""
    nodes = sum(each.own_nodes for each in held.values())
    worth = {way: [each.nodes_worth[way] for each in held.values() if way in each.nodes_worth] for way in _WAYS}
    return {way: _Gain(sum(known) / nodes, sum(known)) for way, known in worth.items() if known}


def _gain_words(held: Mapping[str, PartitionFigures]) -> str:
    if LOAN not in (gains := _gains(held)):
        return ". What loans would gain is unknown, since no job that had one was measured."
    if gains[EXACT_PEAKS].share < SLIGHT:
        return ", but its jobs use what they book, so fitting their requests would gain little."
    share, nodes = (max(0, figure) for figure in gains[LOAN])
    return f", and loans would give {share:.0%} more work in busy periods, which is worth {amount(nodes)} more nodes."


def opening_figures(summary: Overview, settings: Settings) -> list[Figure]:
    """In a replay too, the work to be gained comes first, if it is known."""
    shown, found = figures(summary.headline, summary.work, settings), summary.bottleneck
    if found and LOAN in (gains := _gains(answered_for(found))):
        loans, is_limit = gains.pop(LOAN), bool(_held_by_memory(found))
        when = "in busy periods" if is_limit else "with a full queue, but memory is not known to be the limit"
        others = ", and ".join(f"{gain} with {_WAYS[way]}" for way, gain in gains.items())
        detail = f"Loans would give {loans} {when}. It would be {others}."
        shown[0] = Figure("Work that would be gained", f"{'at most ' * (not is_limit)}{loans.share:+.0%}", detail)
    return shown


def answer_tables(found: Bottleneck | None) -> list[Table]:
    """The figures behind the answer."""
    if not found:
        return []
    title, notes = "What the answer rests on", ["A stranded CPU is idle for want of memory."]
    if found.runs_placed:
        notes.append(f"The history has no NodeList, so the nodes of its latest {found.runs_placed:,} runs are a guess.")
    if any(each.guessed_nodes for each in found.partitions.values()):
        notes.append(f"Guessed sizes are the most ever in use, which can hide stranded CPUs. {_GIVE_SIZES}")
    if any(each.more_work for each in found.partitions.values()):
        notes.append("More work comes from a simulated full queue, and is real only while jobs wait for the nodes.")
    if len(found.partitions) == 1:
        return [Table(title, note=" ".join([*map(_in_words, found.partitions.values()), *notes]))]
    header = ("partition", "limit", "nodes", "usual node", "time with a queue", "then busy", "then stranded")
    states, gains = [], []
    for name, each in found.partitions.items():
        shares = (f"{share:.0%}" for share in (each.share_waiting, each.share_busy, each.share_stranded))
        label, known = name or "(none)", _gains({name: each})
        states.append(
            (label, _LIMITS[each.limit], f"{each.nodes:,}", _node(each), *shares, amount(each.stranded_core_hours))
        )
        gains.append((label, *(str(known.get(way, "unknown")) for way in _WAYS)))
    is_known = any(each.more_work for each in found.partitions.values())
    return [
        Table(title, (*header, "core-hours stranded"), states, " ".join(notes)),
        Table("More work in busy periods", ("partition", *(f"with {way}" for way in _WAYS.values())), gains * is_known),
    ]


def _node(each: PartitionFigures) -> str:
    return f"{each.node_cpus} CPUs, {format_mib(each.node_mib)}{', guessed' * (each.guessed_nodes > 0)}"


def _in_words(each: PartitionFigures) -> str:
    nodes = f"It has {each.nodes:,} node{'s' * (each.nodes > 1)} ({_node(each)})."
    if not each.share_waiting:
        return f"{nodes} No job waited."
    return (
        f"{nodes} Jobs waited {each.share_waiting:.0%} of "
        f"the time, and then {each.share_busy:.0%} of its CPUs were busy and {each.share_stranded:.0%} stranded, "
        f"which makes {amount(each.stranded_core_hours)} core-hours."
    )
