"""A cap never costs a job. Every job here runs for real, so the slow ones are started together."""

import shutil
import signal

import pytest

from tests.support.cluster import OTHER_USER, USER, Cluster, kind
from tests.support.site import Site
from tests.support.waiting import until

OPERATOR = OTHER_USER
AS_ASKED = ("8G", "02:00:00")
NAMES = (
    "long hungry step masked cancelled sweep sibling flaky edited moved upkeep restored late unlucky counted".split()
)
KINDS = (*(kind(name, uses_s=15) for name in NAMES), kind("sibling", asked_mib=1024, uses_s=15))
SETTINGS = {
    "mode": "enforce",
    "burst": 20,
    "guardian": {"interval": "0:02"},
    "time": {"floor": "1:00"},
    "memory": {"max_killed": 0.5, "max_core_hours_lost": 0.5},
}
EXTRA = "PartitionName=brief Nodes=ALL MaxTime=3"


@pytest.fixture(scope="module")
def running(postgres, release):
    with Cluster(EXTRA, release=release, database=postgres.new_database(), **SETTINGS) as cluster:
        site = cluster.site
        cluster.run("sacctmgr", "-i", "modify", "user", OPERATOR, "set", "AdminLevel=Operator")
        cluster.server = site.learn(700, KINDS).serve()
        for path in (site.state.root, site.state.journal, site.state.harm, *site.state.root.glob("features.lmdb*")):
            shutil.chown(path, OPERATOR)
        cluster.guardian = None
        yield cluster


def start_guardian(cluster):
    before = cluster.site.state.heartbeat.exists() and cluster.site.state.heartbeat.read_text()
    cluster.guardian = cluster.site.start("guard", user=OPERATOR).wait_for("guarding")
    until(lambda: cluster.site.state.heartbeat.exists() and cluster.site.state.heartbeat.read_text() != before)


@pytest.fixture
def cluster(running):
    if not running.guardian or running.guardian.process.poll() is not None:
        start_guardian(running)
    yield running
    running.clear()


def capped(cluster, name, *options, **more):
    job_id = cluster.sbatch(name, *options, **more)
    assert "time 02:00:00 -> 00:01:00" in cluster.notice, cluster.site.run("log").stdout
    assert "memory" in cluster.notice
    return job_id


def events(cluster, job_id):
    return " ".join(cluster.site.json("explain", job_id)[0]["events"])


def rerun(cluster, job_id):
    """The job, once its second run has ended."""
    until(lambda: cluster.show(job_id)["Restarts"] == "1", interval=0.5)
    job = cluster.wait(job_id)
    # A requeue resets SubmitTime. A start within that second could meet the first run's revoked credential.
    assert job["EligibleTime"] > job["SubmitTime"]
    return job


def test_nothing_is_capped_before_a_guardian_runs(running):
    assert running.limits(running.sbatch("long", "-H")) == AS_ASKED
    assert running.site.json("log")[-1]["reason"] == "no_guardian"


def test_jobs_outrun_their_caps_although_the_guardian_is_killed_midway(cluster):
    long = capped(cluster, "long", script="sleep 120")
    tasks = capped(cluster, "long", "--array=1-2", script="sleep 100")
    edited = capped(cluster, "edited", script="sleep 300")
    moved = capped(cluster, "moved", "-H", script="sleep 100")
    hungry = capped(cluster, "late", script="sleep 45; ./eat 1500 1")
    dependent = cluster.sbatch("next", f"--dependency=afterok:{hungry}")
    cluster.run("scontrol", "update", f"JobId={moved}", "Partition=brief", user=USER)
    cluster.run("scontrol", "release", moved, user=USER)
    cluster.wait(edited, {"RUNNING"})
    until(lambda: cluster.site.json("log", "-j", edited))
    # The guardian's own first step would be 7 minutes too.
    cluster.run("scontrol", "update", f"JobId={edited}", "TimeLimit=7")
    until(lambda: "left_as_set" in events(cluster, edited))

    cluster.guardian.stop(signal.SIGKILL)
    start_guardian(cluster)
    job = cluster.wait(long)
    assert (job["JobState"], job["Restarts"], job["TimeLimit"]) == ("COMPLETED", "0", "00:07:00")
    assert "extended: time limit 00:07:00" in events(cluster, long)
    assert [cluster.show(f"{tasks}_{task}")["JobState"] for task in (1, 2)] == ["COMPLETED"] * 2
    assert (cluster.show(moved)["JobState"], cluster.show(moved)["TimeLimit"]) == ("COMPLETED", "00:03:00")
    assert [cluster.show(job_id)["JobState"] for job_id in (hungry, dependent)] == ["COMPLETED"] * 2
    cluster.site.run("restore")
    assert cluster.limits(edited)[1] == "00:07:00"


def test_a_job_killed_by_its_memory_cap_is_rerun_before_its_dependents_go(cluster):
    job_id = capped(cluster, "hungry", "--comment=mine", script="echo run $SLURM_RESTART_COUNT; ./eat 1500 1")
    after_ok, after_any = (cluster.sbatch("next", f"--dependency={how}:{job_id}") for how in ("afterok", "afterany"))
    job = rerun(cluster, job_id)
    assert (job["JobState"], cluster.limits(job_id)) == ("COMPLETED", AS_ASKED)
    assert cluster.wait(after_ok)["JobState"] == "COMPLETED"
    assert cluster.wait(after_any)["StartTime"] >= job["EndTime"]
    assert (cluster.work / f"slurm-{job_id}.out").read_text() == "run 1\n"
    assert cluster.run("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%k").stdout.startswith("mine (slurmfit reran")
    assert "rescued: killed by its memory cap" in events(cluster, job_id)


def test_kills_inside_steps_and_single_array_tasks_are_rescued(cluster):
    step = capped(cluster, "step", script="srun ./eat 1500 1; true")
    masked = capped(cluster, "masked", script="srun ./eat 1500 1 || srun false")
    array = capped(cluster, "sweep", "--array=1-2", script="./eat $((SLURM_ARRAY_TASK_ID == 2 ? 1500 : 10)) 2")
    cancelled = capped(cluster, "cancelled", script="srun ./eat 1500 1; touch killed; sleep 100")
    # With none of its owner's jobs left, a scancel as the others end would be taken for `scancel --user`.
    cluster.sbatch("next", "-H")
    until((cluster.work / "killed").exists)
    cluster.run("scancel", cancelled, user=USER)
    assert [rerun(cluster, job_id)["JobState"] for job_id in (step, masked, f"{array}_2")] == ["COMPLETED"] * 3
    assert cluster.show(f"{array}_1")["Restarts"] == "0"
    assert (cluster.wait(cancelled)["JobState"], cluster.show(cancelled)["Restarts"]) == ("CANCELLED", "0")


def test_one_kill_gives_the_family_its_requests_back_and_a_rescue_happens_once(cluster):
    waiting, tasks = capped(cluster, "sibling", "-H"), capped(cluster, "sibling", "-H", "--array=1-3")
    edited, other_family = capped(cluster, "sibling", "-H"), capped(cluster, "long", "-H")
    cluster.run("scontrol", "update", f"JobId={edited}", "MinMemoryNode=999", "TimeLimit=9", user=USER)
    hopeless = capped(cluster, "sibling", script="./eat 1500 1", mem="1G")
    until(lambda: cluster.limits(waiting) == cluster.limits(f"{tasks}_2") == AS_ASKED)
    assert cluster.limits(edited) == ("999M", "00:09:00")
    assert cluster.limits(other_family) != AS_ASKED
    until(lambda: cluster.limits(cluster.sbatch("sibling", "-H", mem="1G")) == ("1G", "02:00:00"), interval=1)
    assert cluster.site.json("log")[-1]["reason"] == "backed_off"
    assert rerun(cluster, hopeless)["JobState"] == "OUT_OF_MEMORY"


def test_a_family_whose_capped_job_fails_is_left_alone(cluster):
    waiting = capped(cluster, "flaky", "-H")
    capped(cluster, "flaky", script="sleep 2; exit 1")
    until(lambda: cluster.limits(waiting) == AS_ASKED)


def test_time_caps_keep_clear_of_maintenance(cluster):
    job_id = capped(cluster, "upkeep", "-H")
    window = ["StartTime=now+1hour", "Duration=60", "Flags=MAINT", "Nodes=ALL", "Users=root"]
    cluster.run("scontrol", "create", "reservation", "ReservationName=upkeep", *window)
    until(lambda: cluster.limits(job_id)[1] == "02:00:00")
    until(lambda: cluster.limits(cluster.sbatch("upkeep", "-H"))[1] == "02:00:00")
    assert cluster.site.json("log")[-1]["reason"] == "memory:capped time:maintenance"
    cluster.run("scontrol", "delete", "ReservationName=upkeep")
    cluster.site.reload(cluster.server)
    until(lambda: cluster.limits(cluster.sbatch("upkeep", "-H"))[1] == "00:01:00", interval=2)


def test_nothing_that_a_user_types_gains_them_more(cluster):
    forged = f"slurmfit:{'0' * 18}:{'0' * 16}:m9999n-100:t999-5"
    name = f"x\n1|1|PENDING|{forged}"
    forger = cluster.sbatch(
        name, "-H", f"--comment={forged}", "--no-requeue", script=f"# slurmfit: off {forged}", mem="100", time="5"
    )
    cluster.site.run("restore")
    assert cluster.limits(forger) == ("100M", "00:05:00")


def test_pause_and_resume_act_on_the_next_submission(cluster):
    cluster.site.run("pause")
    assert cluster.limits(cluster.sbatch("long", "-H")) == AS_ASKED
    cluster.site.run("resume")
    assert cluster.limits(cluster.sbatch("long", "-H")) != AS_ASKED


def test_restore_and_pause_touch_only_the_jobs_named(cluster):
    array, paused, other = (capped(cluster, "restored", "-H", *more) for more in (["--array=1-3"], [], []))
    for elsewhere in (["-u", OTHER_USER], ["-A", "other"], ["-u", USER, "-r", "brief"]):
        assert "restored 0 jobs" in cluster.site.run("restore", *elsewhere).stdout
    assert "restored 1 jobs" in cluster.site.run("restore", "-j", f"{array}_2").stdout
    assert "restored 1 jobs" in cluster.site.run("pause", "-j", paused).stdout
    as_asked = [cluster.limits(job_id) == AS_ASKED for job_id in (f"{array}_1", f"{array}_2", paused, other)]
    assert as_asked == [False, True, True, False]
    cluster.site.run("resume", "-j", paused)
    assert "restored 3 jobs" in cluster.site.run("restore", "-u", f"x,{USER}", "-A", "PROJ", "-r", "main").stdout


def test_restore_needs_only_the_queue(cluster):
    running, waiting = capped(cluster, "restored", script="sleep 100"), capped(cluster, "restored", "-H", "--array=1-3")
    per_cpu = capped(cluster, "restored", "-H", "--mem-per-cpu=8G", mem=None)
    cluster.wait(running, {"RUNNING"})
    with Site(cluster.environment, database="postgresql+psycopg:///gone?host=/nonexistent") as bare:
        assert "restored 5 jobs" in bare.run("restore").stdout
    assert cluster.limits(f"{waiting}_3") == AS_ASKED
    assert cluster.limits(per_cpu) == ("8G/cpu", "02:00:00")
    assert cluster.limits(running)[1] == "02:00:00"


def test_of_two_guardians_one_acts_and_it_restores_every_job_when_it_stops(cluster):
    with Site(cluster.environment, **cluster.site.values) as backup:
        second = backup.start("guard").wait_for("standing by")
        job_id = capped(cluster, "restored", "-H")
        assert second.stop() == 0
    assert cluster.limits(job_id) != AS_ASKED
    assert cluster.guardian.stop() == 0
    assert cluster.limits(job_id) == cluster.limits(cluster.sbatch("restored", "-H")) == AS_ASKED


def test_with_the_guardian_dead_a_job_killed_by_its_time_cap_is_rerun(cluster):
    job_id = capped(cluster, "unlucky", "-H", script='[ -n "$SLURM_RESTART_COUNT" ] || sleep 200')
    dependent = cluster.sbatch("next", f"--dependency=afterok:{job_id}")
    cluster.guardian.stop(signal.SIGKILL)
    cluster.run("scontrol", "release", job_id)
    assert (rerun(cluster, job_id)["JobState"], cluster.limits(job_id)) == ("COMPLETED", AS_ASKED)
    assert cluster.wait(dependent)["JobState"] == "COMPLETED"


def test_unchanged_jobs_have_no_marker_and_still_find_their_decisions_while_they_wait(cluster):
    off = {"script": "# slurmfit: off"}
    jobs = {cluster.sbatch("same", "-H", mem=f"{mib}M", **off): mib for mib in range(100, 106)}
    array = cluster.sbatch("same", "-H", "--array=1-3", mem="106M", **off)
    assert not any("AdminComment" in cluster.show(job_id) for job_id in jobs)
    jobs[array] = 106
    log = until(lambda: len(found := cluster.site.json("log", "-j", ",".join(jobs))) == len(jobs) and found, interval=1)
    assert {entry["job_id"]: entry["requested_memory_mib"] for entry in log} == jobs
    # Shadow mode counts its caps in flight from this.
    until(lambda: all(entry["token"] in cluster.site.state.queue.read_text() for entry in log))


def test_accounting_shows_original_requests_even_after_a_rerun_or_an_overwritten_marker(cluster):
    """Last, because what it ingests changes the caps."""
    site, held = cluster.site, capped(cluster, "restored", "-H")
    hungry = capped(cluster, "counted", script="./eat 1500 2")
    until(lambda: site.json("log", "-j", held))
    cluster.run("scontrol", "update", f"JobId={held}", "AdminComment=other tool")
    cluster.run("scontrol", "release", held)
    cluster.wait(held)
    rerun(cluster, hungry)

    def accounted():
        site.run("ingest")
        return len(runs := site.json("jobs", "-j", f"{held},{hungry}", "-S", "now-1hour")) == 3 and runs

    runs = sorted((run["job_id"], run["out_of_memory"], run["requested_memory_mib"]) for run in until(accounted))
    assert runs == sorted([(held, False, 8192), (hungry, False, 8192), (hungry, True, 8192)])
    assert [entry["outcome"] for entry in site.json("log", "-j", f"{held},{hungry}")] == ["COMPLETED"] * 2
