import pytest

from feature_store.slurm.lending import lending_partitions

NODES = {
    "lends": {"State": "MIXED", "SlurmdStartTime": "7", "Comment": "slurmfit_node=7,lends"},
    "down": {"State": "DOWN+NOT_RESPONDING", "SlurmdStartTime": "None", "Comment": "slurmfit_node=7,lends"},
    "off": {"State": "IDLE+POWERED_DOWN", "SlurmdStartTime": "None", "Comment": "fan", "slurmfit_node": "7,lends"},
    "new": {"State": "DOWN", "SlurmdStartTime": "None"},
    "reinstalled": {"State": "IDLE", "SlurmdStartTime": "9", "Comment": "slurmfit_node=7,lends"},
    "no_agent": {"State": "IDLE", "SlurmdStartTime": "7", "Comment": "slurmfit_node=7,no_agent"},
}


@pytest.mark.parametrize(
    ("nodes", "alone", "with_prolog"),
    [
        ("lends down off", True, True),
        ("lends new", False, True),
        ("lends reinstalled", False, True),
        ("lends no_agent", False, True),
        ("lends new reinstalled", False, False),
        ("new", False, False),
    ],
)
def test_a_partition_lends_if_all_its_nodes_do_or_with_the_prolog_half(nodes, alone, with_prolog):
    records = [NODES[name] | {"Partitions": "main"} for name in nodes.split()]
    assert [lending_partitions(records, prolog) == {"main"} for prolog in (False, True)] == [alone, with_prolog]
