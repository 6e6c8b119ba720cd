"""Arrays and bursts are sized while they wait, from what their first jobs used."""

import signal

import pytest

from feature_store.db.clusters import local_cluster
from feature_store.db.feature_table import sources_of
from feature_store.db.store import Store
from tests.support.cluster import OTHER_USER, USER, USUAL, Cluster, kind
from tests.support.loans import waiting_for
from tests.support.runs import family_of
from tests.support.waiting import until
from trainer.features.size_model import size_models_key

# Ten jobs at a time.
EXTRA = "PartitionName=ten Nodes=ALL MaxTime=2-0 MaxCPUsPerNode=10\nMinJobAge=900"
SETTINGS = {"mode": "enforce", "guardian": {"interval": "0:01"}, "memory": {"floor": "40M"}}
KINDS = tuple(kind(name, asked_mib=2048, uses_mib=20, uses_s=4) for name in ("steady", "grows", "queued", "shifts"))


@pytest.fixture(scope="module", params=[USUAL])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def running(release):
    with Cluster(EXTRA, release=release, **SETTINGS) as cluster:
        cluster.site.learn(300, (*KINDS, kind("steady", 2048, uses_mib=20, uses_s=4, user=OTHER_USER)))
        cluster.guardian = cluster.site.start("guard").wait_for("guarding")
        cluster.server = cluster.site.serve()
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()


def tasks_of(cluster, job_ids):
    """The state, memory and restarts of each."""
    layout = "State:|,MinMemory:|,RestartCnt:"
    rows = cluster.run("squeue", "-hr", "-t", "all", "--noconvert", "-j", job_ids, "-O", layout).stdout.split()
    return [(state, int(mib[:-1]), int(restarts)) for state, mib, restarts in (row.split("|") for row in rows)]


def sized(cluster, job_ids):
    return sum(mib < 2048 for _, mib, _ in tasks_of(cluster, job_ids))


def test_most_tasks_of_a_large_array_of_a_new_family_are_sized(cluster):
    array = cluster.sbatch("unseen", "-p", "ten", "--array=1-200", mem="2G", script="./eat 20 5")
    dependent = cluster.sbatch("next", f"--dependency=afterok:{array}", mem="100")
    assert cluster.wait(dependent, timeout=600)["JobState"] == "COMPLETED"
    assert {(state, restarts) for state, _, restarts in tasks_of(cluster, array)} == {("COMPLETED", 0)}
    assert 160 <= sized(cluster, array) < 200

    cluster.site.run("ingest")
    first, *late = cluster.site.json("log", "-j", array)
    assert (first["tasks"], first["memory_mib"]) == (200, 2048)
    assert all(entry["memory_mib"] < 1024 and entry["model"] for entry in late)
    assert sum(entry["tasks"] for entry in late if entry["applied"]) >= sized(cluster, array)
    runs = cluster.site.json("jobs", "-j", array, "-S", "now-1hour")
    assert {run["requested_memory_mib"] for run in runs} == {2048}


def test_the_guardian_fits_a_size_model_to_the_runs_that_it_fetches_for_waiting_jobs(cluster):
    # So many tasks are never all sized, so the guardian goes on fetching their family's runs.
    cluster.sbatch("hinted", "-H", "--array=1-500", "--comment=size.n=3", mem="2G")
    for n in range(1, 7):
        cluster.sbatch("hinted", f"--comment=size.n={n}", mem="2G", script=f"./eat {20 * n} 3")
    store, key = Store(cluster.site.config.database_url), size_models_key(family_of(USER, "hinted"))

    def fitted():
        with store.transaction() as connection:
            return sources_of(connection, local_cluster(connection, None), [key])

    assert until(fitted, interval=1).keys() == {key}
    store.close()


def test_a_task_that_its_late_size_kills_is_rerun_and_its_dependents_wait(cluster):
    script = "if [ $SLURM_ARRAY_TASK_ID = 1 ]; then ./eat 300 0; else sleep 2; fi"
    array = cluster.sbatch("grows", "-H", "-p", "ten", "--array=1-60", mem="2G", script=script)
    after = [f"--dependency={kind}:{array}" for kind in ("afterok", "afternotok")]
    dependents = [cluster.sbatch("next", each, "--kill-on-invalid-dep=yes", mem="100") for each in after]
    until(lambda: cluster.limits(f"{array}_1")[0] != "2G")
    cluster.run("scontrol", "release", array)
    assert [cluster.wait(each, timeout=300)["JobState"] for each in dependents] == ["COMPLETED", "CANCELLED"]
    first = cluster.show(f"{array}_1")
    assert (first["JobState"], first["Restarts"], first["MinMemoryNode"]) == ("COMPLETED", "1", "2G")
    # The kill gave the waiting tasks their request back.
    assert cluster.limits(f"{array}_60")[0] == "2G"


def test_when_an_arrays_need_changes_little_more_than_its_running_tasks_is_killed(cluster):
    # Capped tasks wait for the shift, when one of them grows first, so that no count depends on the host's speed.
    grow = f"{waiting_for('shifted')}; mkdir first || {waiting_for('all')}; ./eat 200 0"
    # In a file, since a script that reads its limit gets no cap.
    (cluster.work / "task").write_text(f"if [ $SLURM_MEM_PER_NODE -lt 2048 ]; then {grow}; else sleep 2; fi")
    array = cluster.sbatch("shifts", "--array=1-1000%32", mem="2G", script="sh task")

    def capped(*states):
        return sum(state in states and mib < 2048 for state, mib, _ in tasks_of(cluster, array))

    until(lambda: capped("RUNNING") > 20, interval=0.5)
    (cluster.work / "shifted").touch()
    until(lambda: any(restarts for *_, restarts in tasks_of(cluster, array)), interval=0.5)
    until(lambda: not capped("PENDING"), interval=1)
    (cluster.work / "all").touch()
    until(lambda: not capped("PENDING", "RUNNING", "COMPLETING"), interval=1)
    assert 0 < sum(restarts for *_, restarts in tasks_of(cluster, array)) <= 33


def test_an_operator_sizes_nothing_and_is_told_why(cluster):
    """Only an Administrator may write the marker."""
    cluster.run("sacctmgr", "-i", "modify", "user", OTHER_USER, "set", "AdminLevel=Operator")
    cluster.guardian.stop(signal.SIGKILL)
    cluster.run("chown", "-R", OTHER_USER, cluster.site.state.root, cluster.site.socket)
    guardian = cluster.site.start("guard", user=OTHER_USER)
    try:
        array = cluster.sbatch("steady", "-H", "--array=1-100", mem="2G")
        guardian.wait_for("AdminLevel=Administrator")
        assert not sized(cluster, array)
        assert "not size waiting ones" in cluster.site.run("doctor", fails=None).stdout
        cluster.run("sacctmgr", "-i", "modify", "user", OTHER_USER, "set", "AdminLevel=Administrator")
        until(lambda: guardian.send(signal.SIGHUP) or sized(cluster, array), interval=2)
    finally:
        guardian.stop(signal.SIGKILL)
        cluster.run("sacctmgr", "-i", "modify", "user", OTHER_USER, "set", "AdminLevel=None")
        cluster.guardian = cluster.site.start("guard").wait_for("guarding")


def test_a_queued_burst_is_sized_as_its_first_jobs_leave_and_a_person_has_the_last_word(cluster):
    burst = [cluster.sbatch("queued", "-H", "--mem-per-cpu=2G", mem=None) for _ in range(50)]
    first = sized(cluster, ",".join(burst))
    assert 0 < first < 45
    assert cluster.limits(burst[-1])[0] == "2G/cpu"
    cluster.run("scontrol", "update", f"JobId={burst[first]}", "MinMemoryCPU=1507", user=USER)
    cluster.run("scancel", *burst[:first])
    until(lambda: cluster.limits(burst[first + 2])[0] != "2G/cpu")
    cluster.site.run("restore", "-j", burst[first])
    assert cluster.limits(burst[first])[0] == "1507M/cpu"

    cluster.site.run("restore", "-j", burst[first + 1])
    cluster.run("scancel", *burst[first + 2 : -1])
    until(lambda: cluster.limits(burst[-1])[0] != "2G/cpu")
    assert cluster.limits(burst[first + 1])[0] == "2G/cpu"


def test_tasks_under_a_site_limit_on_memory_are_left_alone(cluster):
    """Slurm would no longer hold them to it, once an Operator had changed them."""
    limit = ["sacctmgr", "-i", "modify", "user", OTHER_USER, "set"]
    cluster.run(*limit, "GrpTRES=mem=4096")
    cluster.site.reread_limits(cluster.server)
    limited = cluster.sbatch("steady", "-H", "--array=1-100", mem="2G", user=OTHER_USER)
    free = cluster.sbatch("steady", "-H", "--array=1-100", mem="2G")
    until(lambda: sized(cluster, free))
    assert not sized(cluster, limited)
    cluster.run("scancel", limited)
