"""An overloaded controller carries out a pause late or out of order. The job must still go on."""

import pytest

from tests.support.cluster import USUAL
from tests.support.loans import marked, marking_cluster, waiting_for
from tests.support.waiting import until

# Holds the controller's lock until the call that follows the note, which is the suspension, has timed out.
SLOW_NOTE = """
function slurm_job_modify(update)
  if (update.comment or ""):find("paused") and io.open("{flag}") then os.execute("sleep 12") end
  return slurm.SUCCESS
end
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with marking_cluster(tmp_path_factory.mktemp("hook"), USUAL, "MessageTimeout=4") as running:
        with (running.etc / "job_submit.lua").open("a") as hook:
            hook.write(SLOW_NOTE.format(flag=running.work / "slow"))
        running.run("scontrol", "reconfigure")
        yield running


def paused_once(cluster, name):
    """A borrower that runs again after a pause, until there is a file of this name."""
    unchanged = cluster.sbatch("plain", mem="700M", script=f"touch {name}.full; {waiting_for(f'{name}.room')}")
    until((cluster.work / f"{name}.full").exists)
    script = f"./eat 200 0; touch {name}.grown; {waiting_for(name)}"
    borrower = cluster.sbatch(marked(":m300n-20:lent"), mem="20M", script=script)
    until(lambda: cluster.run("squeue", "-h", "-tS", check=False).stdout, interval=1)
    (cluster.work / f"{name}.room").touch()
    until((cluster.work / f"{name}.grown").exists)
    assert cluster.wait(unchanged)["JobState"] == "COMPLETED"
    return borrower


def test_a_job_that_its_node_froze_after_its_resumption_goes_on_and_an_admins_suspension_stays(cluster):
    borrower = paused_once(cluster, "overtaken")
    cluster.run("scontrol", "suspend", borrower)
    with pytest.raises(AssertionError):
        cluster.wait(borrower, {"RUNNING"}, 15)
    cluster.run("scontrol", "resume", borrower)
    (freezer,) = cluster.directory.glob(f"cg/freezer/*/*/job_{borrower}/step_batch/freezer.state")
    until(lambda: freezer.read_text() == "THAWED\n")
    freezer.write_text("FROZEN")
    (cluster.work / "overtaken").touch()
    assert cluster.wait(borrower)["JobState"] == "COMPLETED"


def test_a_suspension_that_timed_out_and_came_later_is_ended(cluster):
    (cluster.work / "slow").touch()
    borrower = paused_once(cluster, "late")
    assert f"cannot suspend job {borrower}" in (cluster.directory / "log/slurmd-n1.log").read_text()
    cluster.run("scontrol", "suspend", borrower)
    (freezer,) = cluster.directory.glob(f"cg/freezer/*/*/job_{borrower}/step_batch/freezer.state")
    until(lambda: freezer.read_text() == "FROZEN\n")
    (cluster.work / "late").touch()
    assert cluster.wait(borrower)["JobState"] == "COMPLETED"
