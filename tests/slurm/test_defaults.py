"""With `mode = "enforce"` and nothing else set."""

import json
import re
import signal
import subprocess
import time

import pytest

from tests.slurm.test_rescues import AS_ASKED, RAN, RERAN, after, ends
from tests.support.cluster import OTHER_USER, SLURM_USER, USER, Cluster, kind
from tests.support.waiting import needs, until

NAMES = "steady jvm refused counted".split()
HEAP = "class Heap { public static void main(String[] none) { System.out.println(new byte[400 << 20].length); } }"
# As sites write it.
ONLY_ROOT_MAY_UPDATE = """
local ours = slurm_job_modify
function slurm_job_modify(update, job, partitions, uid)
  return uid == 0 and ours(update, job, partitions, uid) or slurm.ERROR
end
"""


@pytest.fixture(scope="module")
def running():
    with Cluster(mode="enforce", assume_rerunnable=False) as cluster:
        cluster.site.learn(400, [kind(name) for name in NAMES])
        cluster.guardian = cluster.site.start("guard").wait_for("guarding")
        cluster.server = cluster.site.serve()
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()


def last_reason(cluster):
    return cluster.site.json("log")[-1]["reason"]


def findings(cluster):
    output = cluster.site.run("doctor", fails=None).stdout
    return {check: rest for rest, check in re.findall(r"^(\w+ +([^:\n]+):.*(?:\n +fix.*)?)", output, re.MULTILINE)}


def test_a_job_that_nobody_called_rerunnable_keeps_its_memory_and_runs_once(cluster):
    work = "./eat 1500 0"
    scripts = (
        f"echo data >in; {work} && cp in out; rm in",
        f"echo row >>results; {work}",
        f"mkdir lock || exit; {work}",
        f"{work} || scancel $SLURM_JOB_ID",
    )
    jobs = [cluster.sbatch("steady", script=script) for script in scripts]
    assert last_reason(cluster) == "memory:not_rerunnable time:capped"
    assert ends(cluster, *jobs) == [RAN] * 4
    assert {cluster.limits(job_id) for job_id in jobs} == {("8G", "00:05:00")}
    assert [(cluster.work / name).read_text() for name in ("out", "results")] == ["data\n", "row\n"]
    array = cluster.show(cluster.sbatch("steady", "-H", "--array=1-500"))
    assert re.fullmatch(r"slurmfit:\w+:\w+:t120-5", array["AdminComment"])


@pytest.mark.parametrize(
    ("options", "script", "reason"),
    [
        (["--requeue"], "true", "capped"),
        ([], "#SBATCH --requeue", "capped"),
        (["--requeue"], "./work || scancel $SLURM_JOB_ID", "memory:unclear_ending time:capped"),
        (["--requeue", "--input=/etc/hosts"], "true", "memory:unclear_ending time:capped"),
        (["--requeue"], "#SBATCH --deadline=now+5hours", "deadline"),
        (["--requeue", "--mail-type=END,TIME_LIMIT_80"], "true", "memory:capped time:limit_mail"),
        (["--requeue", "--mail-type=END,TIME_LIMIT"], "true", "capped"),
        (["--requeue"], "srun batchspawner-singleuser jupyterhub-singleuser", "interactive"),
    ],
    ids=str,
)
def test_consent_allows_a_cap_only_where_a_rerun_can_work(cluster, options, script, reason):
    job_id = cluster.sbatch("steady" if "deadline" not in script else "due", "-H", *options, script=script)
    assert last_reason(cluster) == reason
    assert (cluster.limits(job_id)[0] != "8G") == (reason == "capped" or "memory:capped" in reason)


def test_an_owner_who_turns_requeueing_off_has_the_request_back_at_once(cluster):
    cluster.guardian.send(signal.SIGSTOP)
    try:
        jobs = [cluster.sbatch("steady", "-H", "--requeue", *more) for more in ([], ["--array=1-3"], ["-c2"])]
        assert all(cluster.limits(job_id)[0] != "8G" for job_id in jobs)
        cluster.run("scontrol", "update", f"JobId={jobs[2]}", "MinMemoryNode=777", user=USER)
        cluster.run("scontrol", "update", f"JobId={','.join(jobs)}", "Requeue=0", user=USER)
        assert [cluster.limits(job_id) for job_id in jobs] == [AS_ASKED, AS_ASKED, ("777M", "02:00:00")]
    finally:
        cluster.guardian.send(signal.SIGCONT)


def test_so_have_the_waiting_tasks_of_an_array_that_has_begun(cluster):
    array = cluster.sbatch("steady", "--requeue", "--array=1-3%1", script="sleep 100")
    cluster.wait(f"{array}_1", {"RUNNING"})
    # Slurm renews the hook's list of jobs only after a change in a later second.
    time.sleep(1)
    cluster.sbatch("later", "-H")
    cluster.run("scontrol", "update", f"JobId={array}", "Requeue=0", user=USER)
    until(lambda: cluster.limits(f"{array}_3") == AS_ASKED)


def test_a_jvm_that_runs_out_of_heap_under_a_cap_is_rerun_and_counts_as_harm(cluster):
    needs("java", "javac")
    (cluster.work / "Heap.java").write_text(HEAP)
    (cluster.work / "helper").write_text(f"exec {subprocess.getoutput('command -v java')} Heap.java\n")
    job_id = cluster.sbatch("jvm", "--requeue", "-o", "heap", script="sh helper")
    assert cluster.limits(job_id)[0] != "8G"
    assert ends(cluster, after(cluster, f"afterok:{job_id}"), job_id) == [RAN, RERAN]
    assert (cluster.work / "heap").read_text() == f"{400 << 20}\n"
    until(lambda: cluster.site.run("ingest") and cluster.site.json("log", "--harmed", "-j", job_id), interval=2)
    assert "rerun" in cluster.site.run("explain", job_id).stdout.partition("\n\n")[0]


def test_a_job_that_ends_well_costs_no_call_and_no_python(cluster):
    epilog, calls = cluster.site.directory / "slurmfit-epilog", cluster.work / "calls"
    original = epilog.read_text()

    def traced():
        return "".join(path.read_text() for path in cluster.work.glob("calls.*"))

    # The shell's trace names every command that it runs. Epilogs that shared one file would mix their words.
    epilog.write_text(original.replace("\n", f"\nexec 2>>{calls}.$$; set -x\n", 1))
    try:
        jobs = [cluster.sbatch("counted", *more) for more in ([], ["--no-requeue"], ["--array=1-3"])]
        assert ends(cluster, *jobs[:2], *(f"{jobs[2]}_{task}" for task in (1, 2, 3))) == [RAN] * 5
        assert traced().count("exit 0") >= 5
        assert not re.search("squeue|scontrol|sacct|python", traced())
        assert ends(cluster, cluster.sbatch("counted", script="false")) == [("FAILED", 0)]
        assert re.findall("squeue|scontrol|sacct|python", traced()) == ["squeue"]
        assert ends(cluster, cluster.sbatch("counted", "--requeue")) == [RAN]
        assert set(re.findall("squeue|scontrol|sacct|python", traced())) == {"squeue"}
    finally:
        epilog.write_text(original)


def test_an_ordinary_reservation_is_kept_clear(cluster):
    earlier = cluster.sbatch("steady", "-H")
    assert cluster.limits(earlier)[1] == "00:05:00"
    window = ["StartTime=now+1hour", "Duration=60", "Nodes=n1", f"Users={OTHER_USER}"]
    cluster.run("scontrol", "create", "reservation", "ReservationName=course", *window)
    try:
        until(lambda: cluster.limits(earlier) == AS_ASKED)
        assert cluster.limits(cluster.sbatch("steady", "-H")) == AS_ASKED
        assert last_reason(cluster) == "memory:not_rerunnable time:maintenance"
    finally:
        cluster.run("scontrol", "delete", "ReservationName=course")


def test_a_site_that_refuses_the_update_gets_one_rerun_and_then_no_caps(cluster):
    hook = cluster.etc / "job_submit.lua"
    original = hook.read_text()
    hook.write_text(original + ONLY_ROOT_MAY_UPDATE)
    cluster.guardian.send(signal.SIGSTOP)
    try:
        jobs = [cluster.sbatch("refused", "-H", "--requeue", script="./eat 1500 0") for _ in range(2)]
        found = findings(cluster)
        assert found["guardian's updates"].startswith("ok")
        assert re.match(f"problem.* refuses {SLURM_USER} a change of .*min_mem_per_node", found["epilog's updates"])
        cluster.run("scontrol", "release", ",".join(jobs))
        for job_id in jobs:
            until(
                lambda job_id=job_id: (job := cluster.show(job_id))["Restarts"] == "1" and job["JobState"] == "PENDING"
            )
            cluster.run("scontrol", "update", f"JobId={job_id}", "StartTime=now+2")
        assert ends(cluster, *jobs) == [("OUT_OF_MEMORY", 1)] * 2
    finally:
        cluster.guardian.send(signal.SIGCONT)
        hook.write_text(original)
    until(lambda: cluster.sbatch("steady", "-H", "--requeue") and last_reason(cluster) == "updates_refused", interval=1)
    assert "keeps refusing" in findings(cluster)["epilog's updates"]
    cluster.guardian.send(signal.SIGHUP)
    until(lambda: cluster.sbatch("steady", "-H", "--requeue") and last_reason(cluster) == "capped", interval=1)


@pytest.mark.parametrize(
    ("file", "old", "new", "word"),
    [
        ("cgroup.conf", "ConstrainSwapSpace=yes", "", "ConstrainSwapSpace"),
        ("slurm.conf", "KillWait", "VSizeFactor=110\nKillWait", "VSizeFactor"),
    ],
)
def test_settings_under_which_a_cap_would_not_kill_rule_it_out(cluster, file, old, new, word):
    path = cluster.etc / file
    original = path.read_text()
    try:
        path.write_text(original.replace(old, new))
        cluster.run("scontrol", "reconfigure")
        assert word in findings(cluster)["hard caps"]
        cluster.site.reload(cluster.server)
        until(lambda: cluster.sbatch("steady", "-H", "--requeue") and "slurm_settings" in last_reason(cluster))
    finally:
        path.write_text(original)
        cluster.run("scontrol", "reconfigure")


def test_a_replay_on_slurm_decides_as_one_process_does_although_a_job_of_it_is_lost(cluster):
    site = cluster.site
    command = site.command("replay", "history.psv", "--json", "--decisions", "there.csv", "--on-slurm", "--workers", 1)
    with subprocess.Popen(command, env=site.environment, cwd=site.directory, stdout=subprocess.PIPE) as process:
        job_id = until(lambda: cluster.run("squeue", "-h", "-n", "slurmfit-replay", "-t", "R", "-o", "%i").stdout)
        cluster.run("scancel", "--full", "--signal=KILL", job_id.strip())
        there = json.load(process.stdout)
    assert site.json("replay", "history.psv", "--decisions", "here.csv") == [there]
    assert (site.directory / "here.csv").read_text() == (site.directory / "there.csv").read_text()
    states = cluster.run("sacct", "-nX", "--name=slurmfit-replay", "-o", "State").stdout.split()
    assert states[0] != "COMPLETED" == states[1]
    assert not list(site.directory.glob("slurmfit-replay-*"))
