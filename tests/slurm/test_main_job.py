"""sbatch, through the hook and the server, to the log and back through accounting."""

import signal

import pytest

from tests.support.cluster import OTHER_USER, USER, Cluster, kind
from tests.support.lua import interpreter
from tests.support.waiting import until

EXTRA = """PartitionName=short Nodes=ALL MaxTime=150 DefaultTime=120 DefMemPerCPU=8192
PartitionName=narrow Nodes=ALL MaxTime=2-0 MaxMemPerCPU=120"""
AS_ASKED = ("8G", "02:00:00")
KINDS = (kind("steady"), kind("wasteful"), kind("starved", asked_mib=100, uses_mib=130), kind("slow", uses_s=9000))


@pytest.fixture(scope="module")
def running(postgres, release):
    values = {"mode": "enforce", "require_guardian": False, "burst": 100, "database": postgres.new_database()}
    with Cluster(EXTRA, knobs={"LAB_NODES": "2"}, release=release, **values) as cluster:
        cluster.run("sacctmgr", "-i", "add", "qos", "small", "MaxTRESPerNode=mem=110", "MaxWall=60")
        cluster.server = cluster.site.learn(300, KINDS).serve()
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()


def last_decision(cluster):
    return cluster.site.json("log")[-1]


def test_a_wasteful_job_is_capped_and_the_log_agrees_with_slurm(cluster):
    job_id = cluster.sbatch("wasteful", script="./eat 200 3")
    assert cluster.notice.count("\n") == 1
    assert "memory 8G ->" in cluster.notice
    job = cluster.wait(job_id)
    assert job["JobState"] == "COMPLETED"
    assert last_decision(cluster)["applied"] is False

    (entry,) = until(lambda: cluster.site.run("ingest") and cluster.site.json("log", "-j", job_id))
    assert entry["token"] in job["AdminComment"]
    assert (entry["requested_memory_mib"], entry["requested_time_limit_s"]) == (8192, 7200)
    assert 200 < entry["memory_mib"] < 1024
    assert (job["MinMemoryNode"], job["TimeLimit"]) == (f"{entry['memory_mib']}M", "00:05:00")
    assert (entry["time_limit_s"], entry["applied"], entry["outcome"], entry["model"]) == (300, True, "COMPLETED", 1)
    run = cluster.site.json("jobs", "-j", job_id, "-S", "now-1hour")[-1]
    assert (run["requested_memory_mib"], run["time_limit_s"]) == (8192, 7200)
    assert run["peak_memory_mib"] == pytest.approx(200, abs=10)
    assert "asked 8G, applied" in cluster.site.run("explain", job_id).stdout


def test_a_job_whose_kind_keeps_dying_is_raised_and_lives(cluster):
    job_id = cluster.sbatch("starved", mem="100M", script="./eat 130 1")
    assert cluster.wait(job_id)["JobState"] == "COMPLETED"
    assert cluster.limits(job_id)[0] == f"{last_decision(cluster)['memory_mib']}M" != "100M"


def test_raises_stop_at_site_limits_and_add_no_cpus(cluster):
    assert cluster.limits(cluster.sbatch("slow", "-H"))[1] == "03:00:00"
    assert cluster.limits(cluster.sbatch("slow", "-H", "-p", "short"))[1] == "02:30:00"
    job = cluster.show(cluster.sbatch("starved", "-H", "-p", "narrow", mem="100M"))
    assert (job["MinMemoryNode"], job["NumCPUs"]) == ("120M", "1")


def test_a_request_past_a_site_limit_is_not_capped_into_running(cluster):
    job_id = cluster.sbatch("steady", time="30-0")
    until(lambda: cluster.show(job_id)["Reason"] == "PartitionTimeLimit")
    assert cluster.limits(job_id) == ("8G", "30-00:00:00")
    assert cluster.run("sbatch", "-J", "steady", "--mem=10T", "--wrap", "true", user=USER, check=False).returncode
    assert cluster.limits(cluster.sbatch("steady", "-H", "--qos=small")) == AS_ASKED
    assert {entry["reason"] for entry in cluster.site.json("log")[-3:]} == {"over_site_limit"}


def test_the_form_of_the_request_defaults_and_time_min_are_kept(cluster):
    memory, time = cluster.limits(cluster.sbatch("steady", "-H", "--mem-per-cpu=8G", "--time-min=20", mem=None))
    assert (memory.endswith("M/cpu"), time) == (True, "00:20:00")
    memory, time = cluster.limits(cluster.sbatch("steady", "-H", "-p", "short", mem=None, time=None))
    assert (memory.endswith("M/cpu"), time) == (True, "00:05:00")
    assert last_decision(cluster)["requested_memory_mib"] == 8192


EXEMPT = [
    ({"script": "# slurmfit: off"}, "opt_out"),
    ({"flags": ["--comment=slurmfit=off"]}, "opt_out"),
    ({"flags": ["--export=ALL,SLURMFIT=off"]}, "opt_out"),
    ({"flags": ["--exclusive"]}, "memory:exclusive time:capped"),
    ({"mem": "0", "name": "steady_1"}, "memory:whole_node_memory time:capped"),
    ({"script": "srun --mem=8G ./eat 1 1"}, "memory:script_memory time:capped"),
    ({"script": "java -Xmx7g -jar x.jar"}, "memory:script_memory time:capped"),
    ({"script": "echo $SLURM_JOB_END_TIME"}, "memory:capped time:reads_end_time"),
    ({"name": "sys/dashboard/sys/jupyter"}, "ondemand"),
    ({"flags": ["--no-requeue"]}, "no_requeue"),
    ({"script": "#SBATCH --signal=USR1@300"}, "memory:capped time:signal"),
    ({"user": OTHER_USER}, "little_history"),
]


def test_each_exemption_has_its_reason(cluster):
    for case, reason in EXEMPT:
        options = dict(case)
        job_id = cluster.sbatch(options.pop("name", "steady"), "-H", *options.pop("flags", []), **options)
        assert (cluster.limits(job_id)[1] == "02:00:00") == ("time:capped" not in reason), case
    assert [entry["reason"] for entry in cluster.site.json("log")[-len(EXEMPT) :]] == [reason for _, reason in EXEMPT]


def test_interactive_heterogeneous_and_reserved_jobs_are_untouched(cluster):
    cluster.run("srun", "-J", "steady", "--mem=8G", "-t", "120", "true", user=USER)
    cluster.sbatch("steady", "-H", ":", "--mem=8G")
    reservation = ["ReservationName=course", "StartTime=now+1day", "Duration=600", "Nodes=n2", f"Users={USER}"]
    cluster.run("scontrol", "create", "reservation", *reservation)
    cluster.sbatch("steady", "-H", "--reservation=course")
    reasons = [entry["reason"] for entry in cluster.site.json("log")[-4:]]
    assert reasons == ["interactive", "heterogeneous", "heterogeneous", "reservation"]


def test_workflow_managers_get_no_notice_and_scripts_are_never_kept(cluster):
    job_id = cluster.sbatch("steady", "-H", "--export=ALL,KEY=hunter2", script="# NEXTFLOW TASK\necho hunter2")
    assert cluster.limits(job_id) != AS_ASKED
    assert cluster.notice == ""
    kept = [path.read_bytes() for path in cluster.site.directory.rglob("*.*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [*kept, cluster.site.run("log", "--json").stdout.encode()])


def test_awkward_names_and_a_huge_script_pass(cluster):
    name = 'a%s"b\nc|\udcff'
    assert cluster.run("sbatch", "-H", "-J", name, "--wrap", "true", user=USER).returncode == 0
    assert last_decision(cluster)["name"] == 'a%s"b\nc|\ufffd'
    assert cluster.limits(cluster.sbatch("steady", "-H", script="true\n" * 700_000)) == AS_ASKED


def test_shadow_mode_records_but_changes_nothing(cluster):
    cluster.site.reload(cluster.server, mode="shadow")
    cluster.run("sbatch", "--test-only", "-J", "steady", "--mem=8G", "-t", "120", "--wrap", "true", user=USER)
    job_id = cluster.sbatch("steady", "-H")
    entry = last_decision(cluster)
    cluster.site.reload(cluster.server, mode="enforce")
    assert (cluster.limits(job_id), cluster.notice) == (AS_ASKED, "")
    assert (entry["mode"], entry["time_limit_s"], entry["applied"]) == ("shadow", 300, False)
    cluster.run("scontrol", "release", job_id)
    assert "AdminComment" not in cluster.wait(job_id)
    ended = until(
        lambda: cluster.site.run("ingest") and [e for e in cluster.site.json("log", "-j", job_id) if e["outcome"]]
    )
    assert [(each["token"], each["outcome"]) for each in ended] == [(entry["token"], "COMPLETED")]


def test_ordinary_users_cannot_reach_the_socket(cluster):
    connect = f"print(require('socket.unix').stream():connect('{cluster.site.socket}'))"
    assert "denied" in cluster.run(interpreter("5.1"), "-e", connect, user=USER, group=USER, extra_groups=[]).stdout


def test_doctor_finds_what_is_missing(cluster):
    findings = {finding["check"]: finding for finding in cluster.site.json("doctor")}
    assert {check for check, finding in findings.items() if finding["status"] != "ok"} == {"guardian"}
    assert {"Slurm version", "Lua plugin", "LuaSocket", "epilog", "socket permissions", "model"} <= set(findings)


def test_sbatch_succeeds_with_the_server_hung_or_stopped(cluster):
    cluster.server.send(signal.SIGSTOP)
    hung = cluster.sbatch("steady", "-H")
    cluster.server.stop(signal.SIGKILL)
    assert cluster.limits(hung) == cluster.limits(cluster.sbatch("steady", "-H")) == AS_ASKED
    assert "server: not answering" in cluster.site.run("doctor", fails=True).stdout
    cluster.server = cluster.site.serve()
    assert cluster.limits(cluster.sbatch("steady", "-H")) != AS_ASKED
