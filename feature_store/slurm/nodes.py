"""A node's size and partitions, and when its idle CPUs count as stranded."""

from typing import Any

from msgspec import Struct


class Node(Struct, frozen=True, gc=False, array_like=True):
    # What jobs can book.
    cpus: int
    memory_mib: int
    partitions: tuple[str, ...]
    guessed: bool = False


def node_of(record: dict[str, str]) -> Node:
    """For a record of `scontrol show node`. Raises KeyError or ValueError."""
    return Node(
        cpus=max(1, int(record.get("CPUEfctv") or record["CPUTot"])),
        memory_mib=int(record["RealMemory"]) - int(record.get("MemSpecLimit", 0)),
        partitions=tuple(filter(None, record.get("Partitions", "").split(","))),
    )


def is_stranding(node: Node, booked_mib: Any, waiting_mib: Any) -> Any:
    """Whether most of its memory is booked, and the rest would not hold the mean waiting job. Takes arrays too.

    `waiting_mib` is 0 while no job waits.
    """
    free_mib = node.memory_mib - booked_mib
    return (free_mib < booked_mib) & (free_mib < waiting_mib) & (waiting_mib > 0)
