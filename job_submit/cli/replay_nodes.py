"""Finds the sizes of the nodes on which a replayed history ran."""

from collections.abc import Mapping
from statistics import mode

from feature_store.readers.node_lists import node_names
from feature_store.readers.node_sizes import nodes_if_reachable
from feature_store.records import UNNAMED_CLUSTER
from feature_store.slurm.nodes import Node
from job_submit.cli.history import ClusterHistory
from job_submit.config.loading import Config, parse_config
from job_submit.config.rules import overlaid
from job_submit.reports.output import warn

# The latest runs are enough to tell whether some nodes are theirs.
_RUNS_CHECKED = 1000


def nodes_of(history: ClusterHistory, given: Mapping[str, Node] | None) -> Mapping[str, Node]:
    """Those that were given, or else this host's Slurm's. Empty if they are another cluster's."""
    runs = history.runs[-_RUNS_CHECKED:]
    names = {name for run in runs for name in node_names(run.node_list, run.nodes) or ()}
    partitions, nodes = {run.partition for run in runs}, given or {}
    if names and not given:
        nodes = nodes_if_reachable(None if history.cluster == UNNAMED_CLUSTER else history.cluster)
    if names.intersection(nodes) if names else any(partitions.intersection(each.partitions) for each in nodes.values()):
        return nodes
    if given:
        missing = "nodes" if names else "partitions"
        warn(f"--nodes has none of the {missing} that cluster {history.cluster} used, so its nodes' sizes are guessed.")
    return {}


def with_node_size(config: Config, nodes: Mapping[str, Node]) -> Config:
    """Loans are sized for the commonest node, unless the configuration gives a size."""
    if config.settings.replay.node_mib or not nodes:
        return config
    size = {"replay": {"max_memory": f"{max(1, mode(node.memory_mib for node in nodes.values()))}M"}}
    return parse_config(overlaid(config.values, size), config.path)
