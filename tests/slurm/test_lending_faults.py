"""Loans on a node with cgroup v1 that is under strain, or whose daemons fail."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.agents import as_in_its_unit, start_agent
from tests.support.cluster import HERE, USUAL
from tests.support.loans import TOKEN, held_mib, is_closed, marked, marking_cluster, waiting_for
from tests.support.waiting import until

NODE_MIB = 2000


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with marking_cluster(tmp_path_factory.mktemp("hook"), USUAL, LAB_MEMORY=str(NODE_MIB)) as running:
        yield running


@pytest.fixture(autouse=True)
def _no_jobs_left(cluster):
    yield
    cluster.clear()


@contextmanager
def hung(cluster, daemon):
    pid = int((cluster.directory / f"run/{daemon}.lab").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def begun(cluster, name, script, **request):
    job_id = cluster.sbatch(name, script=f"touch $SLURM_JOB_ID; {script}", **request)
    until((cluster.work / job_id).exists)
    return job_id


def assert_completed(cluster, *job_ids):
    ends = [cluster.wait(job_id) for job_id in job_ids]
    assert [(end["JobState"], end["Restarts"]) for end in ends] == [("COMPLETED", "0")] * len(job_ids)


def test_an_unchanged_job_begins_only_once_a_borrowers_files_are_gone(cluster):
    file = Path("/dev/shm", cluster.directory.name)
    script = f"head -c 600M /dev/zero >{file} && touch written; {waiting_for('leave')}"
    try:
        borrower = begun(cluster, marked(":m700n-100:lent"), script, mem="100M")
        until((cluster.work / "written").exists)
        unchanged = cluster.sbatch("plain", mem="1500M", script="touch unchanged")
        cluster.wait(unchanged, {"SUSPENDED"})
        (cluster.work / "leave").touch()
        assert_completed(cluster, borrower)
        with pytest.raises(AssertionError):
            until((cluster.work / "unchanged").exists, 6)
    finally:
        file.unlink(missing_ok=True)
    assert_completed(cluster, unchanged)


def test_tasks_that_fill_the_node_do_not_wait_for_the_end_of_the_job_that_submitted_them(cluster):
    # Each task holds a part of its memory until all have, which leaves the node with nothing to spare.
    task = "./eat 200 300 & sleep 3; ./eat 330 0 && kill $!"
    submit = f"sbatch --wait --array=1-6 --mem=20 -J '{marked(':m600n-20:lent')}' --wrap '{task}'"
    assert_completed(cluster, cluster.sbatch("head", mem="800M", script=f"sleep 1; {submit}"))


def test_with_the_agent_dead_and_the_controller_hung_a_borrower_is_still_held_paused_and_resumed(cluster):
    unchanged = begun(cluster, "plain", waiting_for("end"), mem="1700M")
    script = f"{waiting_for('go')}; srun true & sleep 0.5; ./grow populate 450 0 && wait $!"
    borrower = begun(cluster, marked(":m500n-50:lent"), script, mem="50M", time="1")
    cluster.agent.stop(signal.SIGKILL)
    with hung(cluster, "slurmctld"):
        (cluster.work / "go").touch()
        until(lambda: "1\n" in map(Path.read_text, cluster.directory.glob("cg/freezer/*/*/*/*/freezer.self_freezing")))
    # srun was waiting for the controller when its job was frozen.
    until(lambda: list(cluster.directory.glob(f"cg/memory/slurm*/*/job_{borrower}/step_0")))
    paused = cluster.wait(borrower, {"SUSPENDED"})
    assert is_closed(cluster)
    assert held_mib(cluster, borrower) < 300
    cluster.restart_slurmd()
    assert cluster.show(borrower)["RunTime"] == paused["RunTime"]
    (cluster.work / "end").touch()
    assert_completed(cluster, unchanged, borrower)
    until(lambda: not is_closed(cluster))
    cluster.agent = start_agent(cluster.site)


@pytest.mark.parametrize("seed", os.environ.get("STRESS_SEEDS", "1").split())
def test_twenty_borrowers_that_grow_at_once_all_complete_while_the_agent_is_killed(cluster, seed):
    cluster.agent.stop()
    agent = [*as_in_its_unit(), *cluster.site.command("agent")]
    found = json.loads(cluster.run(sys.executable, HERE / "stress.py", seed, NODE_MIB, TOKEN, *agent).stdout)
    assert found["ends"] == [["COMPLETED", "0"]] * found["submitted"], found["output"]
    assert NODE_MIB / 2 < found["most_held_mib"] <= NODE_MIB
