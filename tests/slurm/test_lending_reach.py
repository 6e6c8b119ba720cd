"""How much of a live mix gets a loan, with `mode = "enforce"` and nothing else set."""

import signal
import time
from pathlib import Path

import pytest

from feature_store.slurm.load import PartitionLoad, read_load
from tests.support.cluster import OTHER_USER, USER, Cluster, kind
from tests.support.waiting import until

NEXTFLOW = (Path(__file__).parents[1] / "data/workflows/nextflow-shaped.sh").read_text().partition("\n")[2]
# Only USER has any history.
KINDS = tuple(
    kind(f"{name}_{size}", uses_mib=mib)
    for name in ("sweep", "align")
    for size, mib in (("small", 200), ("medium", 600), ("large", 2000))
)


@pytest.fixture(scope="module")
def running():
    defaults = {"assume_rerunnable": False, "control_share": 0.05}
    with Cluster(lending=True, mode="enforce", **defaults) as cluster:
        cluster.run("sacctmgr", "-i", "add", "qos", "bounded", "MaxTRESPerUser=mem=64G")
        cluster.run("sacctmgr", "-i", "modify", "user", USER, "set", "qos=normal,bounded", "defaultqos=normal")
        cluster.site.learn(400, KINDS).start("guard").wait_for("guarding")
        cluster.server = cluster.site.serve()
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.run("scancel", "--partition=main")


def loans(cluster, *job_ids):
    """For each waiting task, whether it has a loan and less than its 8G booked."""
    rows = cluster.run("squeue", "-hr", "--noconvert", "-j", ",".join(job_ids), "-O", "MinMemory:|,admin_comment:")
    cells = [row.split("|") for row in rows.stdout.splitlines()]
    return [":lent" in comment and int(memory[:-1]) < 8192 for memory, comment in cells]


def test_nine_tasks_in_ten_of_a_mix_have_a_loan_from_their_submission(cluster):
    kinds = {
        "known arrays": [cluster.sbatch("sweep_small", "-H", "--array=1-500") for _ in range(2)],
        "new family": [cluster.sbatch("unseen", "-H", "--array=1-300")],
        "new user": [cluster.sbatch("first", "-H", "--array=1-200", user=OTHER_USER)],
        "memory limit": [cluster.sbatch("align_small", "-H", "--array=1-200", "--qos=bounded")],
        "Java": [cluster.sbatch("align_medium", "-H", "--array=1-100", script="java -Xmx7g -jar a.jar")],
        "own steps": [cluster.sbatch("align_large", "-H", "--array=1-50", script="srun --mem=$SLURM_MEM_PER_NODE a")],
        "Nextflow": [cluster.sbatch(f"nf-TASK_({n})", "-H", "--no-requeue", script=NEXTFLOW) for n in range(60)],
    }
    shares = {name: sum(found := loans(cluster, *ids)) / len(found) for name, ids in kinds.items()}
    # The control group takes one single job in twenty.
    assert shares.pop("Nextflow") > 0.7
    assert shares == dict.fromkeys(shares, 1)
    session = cluster.sbatch("sweep_small", "-H", "--array=1-30", script="jupyter lab")
    assert not any(loans(cluster, session))


def test_an_array_that_the_server_missed_gets_its_loan_while_it_waits(cluster):
    assert all(loans(cluster, cluster.sbatch("sweep_small", "-H", "--array=1-30")))
    cluster.server.stop(signal.SIGKILL)
    missed = cluster.sbatch("sweep_small", "-H", "--array=1-30", script="echo $SLURM_MEM_PER_NODE >seen")
    per_cpu = cluster.sbatch("sweep_small", "-H", "--array=1-30", "--mem-per-cpu=8G", mem=None)
    whole_nodes = cluster.sbatch("sweep_small", "-H", "--array=1-30", "--exclusive")
    cluster.run("scontrol", "update", f"JobId={missed}_30", "MinMemoryNode=507", user=USER)
    assert not any(loans(cluster, missed, per_cpu))
    cluster.server = cluster.site.serve()
    until(lambda: sum(loans(cluster, missed, per_cpu)) == 59, interval=1)
    assert (cluster.limits(f"{missed}_30")[0], cluster.limits(per_cpu)[0][-5:]) == ("507M", "M/cpu")
    assert not any(loans(cluster, whole_nodes))
    cluster.run("scontrol", "release", f"{missed}_1")
    assert cluster.wait(f"{missed}_1")["JobState"] == "COMPLETED"
    assert (cluster.work / "seen").read_text() == "8192\n"
    (entry,) = cluster.site.json("log", "-j", missed)
    assert (entry["lent"], entry["requested_memory_mib"]) == (True, 8192)


def test_an_array_that_waits_for_a_forecast_gets_a_loan_and_its_owner_cannot_forge_one(cluster):
    cluster.site.reload(cluster.server, ingest={"stale_after": "0:01"})
    until(lambda: ":l8192n:lent" in cluster.show(cluster.sbatch("sweep_small", "-H", "--array=1-30"))["AdminComment"])
    array = cluster.sbatch("sweep_small", "-H", "--array=1-30", script="echo $SLURM_MEM_PER_NODE >seen")
    cluster.run("scontrol", "update", f"JobId={array}_30", "MinMemoryNode=307", user=USER)
    cluster.site.reload(cluster.server, ingest={"stale_after": "1-0"})
    until(lambda: ":m8192n-" in cluster.show(f"{array}_29")["AdminComment"], interval=1)
    for task, seen in ((1, "8192\n"), (30, "307\n")):
        cluster.run("scontrol", "release", f"{array}_{task}")
        assert cluster.wait(f"{array}_{task}")["JobState"] == "COMPLETED"
        assert (cluster.work / "seen").read_text() == seen


def test_the_load_counts_cpus_as_stranded_only_while_a_job_waits_for_memory(cluster, monkeypatch):
    def submit(*options, mem):
        return cluster.sbatch("load", "--comment=slurmfit=off", "-c4", *options, script="sleep 60", mem=mem)

    def load():
        return read_load(time.time()).partitions["main"]

    for name in ("PATH", "SLURM_CONF"):
        monkeypatch.setenv(name, cluster.environment[name])
    first = submit(mem="200G")
    cluster.wait(first, {"RUNNING"})
    submit("-H", mem="200G"), submit(f"--dependency=afterany:{first}", mem="200G")
    until(lambda: load() == PartitionLoad(busy_cpus=4, idle_cpus=60))
    submit("--array=1-3", "--mem-per-cpu=25G", mem=None)
    found = load()
    assert (found.busy_cpus, found.stranded_cpus, found.idle_cpus, found.waiting_jobs) == (4, 60, 0, 3)
    assert 0 < found.mean_wait_s <= found.longest_wait_s < 60
