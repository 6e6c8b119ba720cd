"""Limits on billing, Relative QOS and running minutes, as each release of Slurm enforces them."""

import time

import pytest

from feature_store.slurm.limits_reader import AssociationDump
from tests.support.cluster import OLDEST, OTHER_USER, USER, Cluster, kind
from tests.support.history import generated_export
from tests.support.waiting import until

# One CPU with 100M bills 12, and each 10M more adds 1.
EXTRA = """AccountingStorageEnforce=limits,qos
PriorityType=priority/multifactor
PartitionName=billed Nodes=ALL MaxTime=2-0 TRESBillingWeights="CPU=1536K,Mem=102.4G,Node=0.5"
"""
KINDS = (
    kind("steady"),
    kind("starved", asked_mib=100, uses_mib=140),
    kind("slow", uses_s=9000),
)
BOTH = kind("both", asked_mib=100, uses_mib=140, uses_s=9000)
QOS = {
    "perjob": "MaxTRES=billing=12",
    "pernode": "MaxTRESPerNode=billing=12",
    "peruser": "MaxTRESPerUser=billing=12",
    "peraccount": "MaxTRESPerAccount=billing=12",
    "group": "GrpTRES=billing=12",
    "minutes": "MaxTRESMins=billing=1800",
    "mibminutes": "MaxTRESMins=mem=14000",
    "cpuminutes": "MaxTRESMins=billing=150",
    "least": "MinTRES=billing=102",
    "halved": "LimitFactor=0.5",
}
NEWER_QOS = {
    "userrun": "MaxTRESRunMinsPerUser=cpu=150",
    "accountrun": "MaxTRESRunMinsPerAccount=cpu=150",
    "relative": "Flags=DenyOnLimit,Relative MaxTRES=mem=10",
}


@pytest.fixture(scope="module")
def running(release):
    values = {"mode": "enforce", "require_guardian": False, "burst": 100}
    with Cluster(EXTRA, knobs={"LAB_MEMORY": "12000"}, release=release, **values) as cluster:
        wanted = QOS | (NEWER_QOS if release != OLDEST else {})
        for name, limits in wanted.items():
            flags = [] if "Flags" in limits else ["Flags=DenyOnLimit"]
            cluster.run("sacctmgr", "-i", "add", "qos", name, *flags, *limits.split())
        for account, limit in (("own", "MaxTRES=billing=12"), ("above", "GrpTRES=billing=12")):
            cluster.run("sacctmgr", "-i", "add", "account", account, limit)
        cluster.run("sacctmgr", "-i", "add", "account", "below", "parent=above")
        cluster.run("sacctmgr", "-i", "add", "account", "twice", "MaxTRES=billing=24")
        cluster.run("sacctmgr", "-i", "add", "user", USER, "account=own,below,twice")
        cluster.run("sacctmgr", "-i", "modify", "user", USER, "set", f"qos=normal,{','.join(wanted)}")
        cluster.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "Flags=DenyOnLimit")
        # Jobs that lost a step for want of memory, and then ran out of time.
        rows = generated_export(61, time.time(), [BOTH])
        rows = [row if ".batch" in row else row.replace("OUT_OF_MEMORY", "TIMEOUT") for row in rows]
        cluster.site.run("ingest", cluster.site.write("both.psv", rows))
        cluster.site.learn(300, KINDS).serve()
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()


def held(cluster, name, *options, partition="billed", **request):
    """The limits with which Slurm took the job. Every QOS here refuses a job that passes a limit."""
    return cluster.limits(cluster.sbatch(name, "-H", "-p", partition, *options, **request))


def refused(cluster, name, *options):
    command = ["sbatch", "-H", "-J", name, "-p", "billed", "--mem=8G", "-t", "120", *options, "--wrap", "true"]
    return "violates accounting/QOS policy" in cluster.run(*command, user=USER, check=False).stderr


def test_without_a_limit_these_jobs_are_changed(cluster):
    assert int(held(cluster, "starved", mem="100M")[0][:-1]) > 130
    assert held(cluster, "slow")[1] == "03:00:00"
    assert int(held(cluster, "steady")[0][:-1]) < 1000


@pytest.mark.parametrize("place", ["-qperjob", "-qpernode", "-qperuser", "-qperaccount", "-qgroup", "-Aown", "-Abelow"])
def test_a_raise_stops_at_the_last_mib_that_a_billing_limit_allows(cluster, place):
    assert held(cluster, "starved", place, mem="100M")[0] == "109M"
    assert refused(cluster, "new", place, "--mem=110M", "--comment=slurmfit=off")
    assert refused(cluster, "steady", place)


def test_a_qos_may_tighten_the_limits_of_an_association(cluster):
    assert held(cluster, "starved", "-Atwice", "-qhalved", mem="100M")[0] == "109M"


def test_a_raised_job_runs_under_its_billing_limit(cluster):
    job = cluster.wait(cluster.sbatch("starved", "-p", "billed", "-qperjob", "--mem-per-cpu=100M", mem=None))
    assert (job["JobState"], job["MinMemoryCPU"]) == ("COMPLETED", "109M")


@pytest.mark.parametrize("qos", ["minutes", "mibminutes"])
def test_raises_of_memory_and_time_fit_a_limit_on_minutes_together(cluster, qos):
    memory, time_limit = held(cluster, "both", "-q", qos, mem="100M")
    assert int(memory[:-1]) > 100
    assert time_limit > "02:00:00"
    assert refused(cluster, "steady", "-q", qos)


def test_without_weights_cpus_are_billed(cluster):
    assert held(cluster, "slow", "-qcpuminutes", partition="main")[1] == "02:30:00"


def test_a_cap_keeps_the_least_bill_that_a_qos_takes(cluster):
    assert held(cluster, "steady", "-qleast")[0] == "1000M"


def test_limits_on_running_minutes_and_relative_limits(cluster):
    if cluster.release == OLDEST:
        assert cluster.run("sacctmgr", "-i", "add", "qos", "new", "Flags=Relative", check=False).returncode
        return
    for qos in ("userrun", "accountrun"):
        assert held(cluster, "slow", "-q", qos)[1] == "02:30:00"
        assert refused(cluster, "steady", "-q", qos, "-t", "151")
    # A tenth of the node is 1200M.
    assert int(held(cluster, "starved", "-qrelative", mem="100M")[0][:-1]) > 130
    assert refused(cluster, "steady", "-qrelative", "--mem=1201M")
    assert cluster.site.json("log")[-1]["reason"] == "over_site_limit"
    held(cluster, "steady", "-qrelative", mem="1200M")
    assert cluster.site.json("log")[-1]["reason"] != "over_site_limit"


def test_a_request_that_the_store_refuses_stops_nothing(cluster):
    absurd = "sbatch --test-only -n 2000000000 -c 2 --mem-per-cpu=4000000000 -t 5 --wrap true".split()
    assert "slurmfit" not in cluster.run(*absurd, user=OTHER_USER, check=False).stderr
    job_id = cluster.sbatch("steady")
    cluster.wait(job_id)
    until(lambda: cluster.site.run("ingest") and cluster.site.json("log", "-j", job_id))
    path = cluster.site.state.set_aside
    (line,) = until(lambda: path.exists() and path.read_text().splitlines())
    assert '"reason":"over_site_limit"' in line
    assert '"requested_memory_mib":16000000000000000000' in line
    assert cluster.site.status().bad_requests == 0
    assert "the store refused 1 of the records" in cluster.site.run("doctor", fails=None).stdout


def test_associations_are_read_again_only_after_a_change_in_accounting(running, monkeypatch):
    for name in ("SLURM_CONF", "PATH"):
        monkeypatch.setenv(name, running.environment[name])
    # Longer than the allowance for slurmdbd's clock.
    time.sleep(7)
    dump = AssociationDump()
    first = dump.records("lab", time.time())
    assert dump.records("lab", time.time()) is first
    running.run("sacctmgr", "-i", "add", "account", "late")
    assert any("late" in record.values() for record in dump.records("lab", time.time()))
