"""PriorityFlags with which Slurm bills only the largest TRES."""

import pytest

from tests.support.cluster import NEWEST, USER, USUAL, Cluster, kind

EXTRA = """AccountingStorageEnforce=limits,qos
PriorityType=priority/multifactor
PartitionName=billed Nodes=ALL MaxTime=2-0 QOS=normal TRESBillingWeights="CPU=5,Mem=0.1"
"""


@pytest.mark.parametrize(("slurm", "flag"), [(USUAL, "MAX_TRES"), (NEWEST, "MAX_TRES_GRES")])
def test_memory_may_take_the_whole_limit_of_the_partitions_qos(slurm, flag):
    with Cluster(f"{EXTRA}PriorityFlags={flag}", release=slurm, mode="enforce", require_guardian=False) as cluster:
        cluster.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "Flags=DenyOnLimit", "MaxTRES=billing=11")
        cluster.site.learn(200, [kind("steady"), kind("starved", asked_mib=100, uses_mib=140)]).serve()
        assert cluster.limits(cluster.sbatch("starved", "-H", "-p", "billed", mem="100M"))[0] == "119M"
        for name, memory in (("new", "120M"), ("steady", "8G")):
            command = ["sbatch", "-H", "-J", name, "-p", "billed", "--mem", memory, "-t", "120", "--wrap", "true"]
            assert "QOSMaxBillingPerJob" in cluster.run(*command, user=USER, check=False).stderr
