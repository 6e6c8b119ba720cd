"""With time_min_as_soft_limit, the scheduler plans with our estimate and the job keeps its own limit."""

import time

import pytest

from tests.support.cluster import NEWEST, USUAL, Cluster, kind
from tests.support.waiting import until

OPTION = ",time_min_as_soft_limit"
EXTRA = f"SchedulerParameters=bf_interval=1,batch_sched_delay=0{OPTION}"
SETTINGS = {"mode": "enforce", "guardian": {"interval": "0:01"}, "time": {"floor": "1:00"}, "memory": {"cap": False}}
TWO_HOURS, PLANNED = "02:00:00", "00:01:00"


@pytest.fixture(scope="module", params=[USUAL, NEWEST])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def running(release):
    with Cluster(EXTRA, release=release, **SETTINGS) as cluster:
        cluster.server = cluster.site.learn(300, (kind("steady", uses_s=30),)).serve()
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()
    running.run("scontrol", "delete", "ReservationName=repair", check=False)


@pytest.fixture
def guardian(cluster):
    daemon = cluster.site.start("guard").wait_for("guarding")
    yield daemon
    daemon.stop()


def times(cluster, job_id):
    job = cluster.show(job_id)
    return job["TimeLimit"], job["TimeMin"]


def reserve(cluster, start):
    options = ["Duration=60", "Nodes=ALL", "Users=root", "Flags=MAINT,IGNORE_JOBS"]
    cluster.run("scontrol", "create", "reservation", "ReservationName=repair", f"StartTime={start}", *options)


def test_a_long_job_is_planned_short_and_backfilled_and_keeps_its_limit_and_its_signal(cluster):
    cluster.wait(cluster.sbatch("first", "-c", 32, time="30", script="# slurmfit: off\nsleep 600"), {"RUNNING"})
    cluster.sbatch("wide", "-c", 64, script="# slurmfit: off")
    twin = cluster.sbatch("steady", script="# slurmfit: off")
    script = "#SBATCH --signal=B:USR1@600\ntrap 'exit 1' USR1\nsleep 100 & wait"
    job_id = cluster.sbatch("steady", "--no-requeue", script=script)
    assert "time planned as 00:01:00, may run 02:00:00" in cluster.notice
    # No guardian runs, and the job outlasts its planned minute.
    job = cluster.wait(job_id)
    assert (job["JobState"], job["Restarts"], *times(cluster, job_id)) == ("COMPLETED", "0", TWO_HOURS, PLANNED)
    assert cluster.show(twin)["JobState"] == "PENDING"

    (entry,) = until(lambda: cluster.site.run("ingest") and cluster.site.json("log", "-j", job_id))
    assert (entry["time_limit_s"], entry["planned_time_s"], entry["applied"]) == (7200, 60, True)
    until(lambda: '"extended"' in cluster.site.run("report", "--json").stdout)
    assert cluster.site.json("report")[0]["time"]["slurmfit"]["extended"] > 0


def test_an_owners_time_min_stays_and_a_script_that_reads_its_end_is_left_alone(cluster):
    assert times(cluster, cluster.sbatch("steady", "-H", "--time-min=20")) == (TWO_HOURS, "00:20:00")
    assert times(cluster, cluster.sbatch("steady", "-H", script="echo $SLURM_JOB_END_TIME")) == (TWO_HOURS, "N/A")
    reasons = [entry["reason"].partition("time:")[2] for entry in cluster.site.json("log")[-2:]]
    assert reasons == ["own_time_min", "reads_end_time"]


def test_jobs_wait_for_maintenance_as_they_would_have(cluster, guardian):
    earlier = cluster.sbatch("steady", "-H")
    assert times(cluster, earlier) == (TWO_HOURS, PLANNED)
    # slurmctld shows a hook the reservations of the second before.
    time.sleep(1)
    reserve(cluster, "now+20minutes")
    later = cluster.sbatch("steady")
    assert times(cluster, later) == (TWO_HOURS, "N/A")
    until(lambda: times(cluster, earlier) == (TWO_HOURS, "N/A"))
    cluster.run("scontrol", "release", earlier)
    cluster.wait(cluster.sbatch("short", time="5"))
    assert [cluster.show(each)["JobState"] for each in (earlier, later)] == ["PENDING"] * 2


def test_the_plan_is_taken_back_from_a_deadline_and_when_the_option_goes(cluster, guardian):
    until(lambda: times(cluster, cluster.sbatch("steady", "-H"))[1] == PLANNED, interval=2)
    waiting, hurried = cluster.sbatch("steady", "-H"), cluster.sbatch("steady_b", "-H", "--deadline=now+3hours")
    assert "planned" in cluster.notice
    until(lambda: times(cluster, hurried) == (TWO_HOURS, "N/A"))
    assert times(cluster, waiting) == (TWO_HOURS, PLANNED)

    settings = cluster.etc / "slurm.conf"
    settings.write_text(settings.read_text().replace(OPTION, ""))
    cluster.run("scontrol", "reconfigure")
    until(lambda: "TimeMin=N/A" in cluster.run("scontrol", "show", "job", waiting, check=False).stdout)
    assert times(cluster, waiting) == (TWO_HOURS, "N/A")
    until(lambda: times(cluster, cluster.sbatch("steady", "-H")) == (PLANNED, "N/A"), interval=1)
