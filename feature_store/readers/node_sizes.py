"""Reads nodes' sizes and partitions, from saved output of `scontrol show nodes` or from Slurm."""

from pathlib import Path

from feature_store.errors import SlurmfitError
from feature_store.slurm import commands as slurm
from feature_store.slurm.nodes import Node, node_of

_FIX = "Save it again with: scontrol -a show nodes > nodes.txt"


def read_nodes(path: Path) -> dict[str, Node]:
    """With or without --oneliner."""
    records = slurm.records_in(path.read_text(encoding="utf-8-sig", errors="replace"), "node")
    if not records:
        raise SlurmfitError(f"{path} has no line that starts with NodeName=. {_FIX}")
    return _by_name(records, str(path))


def nodes_if_reachable(cluster: str | None = None) -> dict[str, Node]:
    """Empty on a host without Slurm, or if its Slurm runs another cluster than the one named."""
    settings = slurm.settings_if_reachable()
    if not settings or cluster not in (None, settings.get("ClusterName")):
        return {}
    return _by_name(slurm.show("node"), "Slurm's answer")


def _by_name(records: list[dict[str, str]], source: str) -> dict[str, Node]:
    nodes = {}
    for record in records:
        try:
            nodes[record["NodeName"]] = node_of(record)
        except (KeyError, ValueError):
            name = record["NodeName"][:40]
            raise SlurmfitError(f"{source} has no readable CPUTot and RealMemory for node {name!r}. {_FIX}") from None
    return nodes
