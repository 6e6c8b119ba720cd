"""What the plugin does on a node with cgroup v1. Every job runs for real, with a marker that the test gives it."""

import re
import time

import pytest

from feature_store.request import Request
from feature_store.slurm.limits_reader import read_site_limits
from tests.support.agents import configure_advice, start_agent
from tests.support.cluster import NEWEST, USER, USUAL, prefix_of
from tests.support.loans import (
    NODE_MIB,
    PAUSE_NOTE,
    TOKEN,
    held_mib,
    holding,
    is_closed,
    marked,
    marking_cluster,
    waiting_for,
)
from tests.support.waiting import until

# Prints the limits of the step and of the job, in MiB.
LIMITS = """step=/sys/fs/cgroup/memory$(sed -n 's|.*:memory:\\(.*/step_[^/]*\\).*|\\1|p' /proc/self/cgroup)
for file in limit memsw.limit ../limit; do
  echo $(($(cat $step/$(echo $file | sed 's|[a-z.]*$|memory.&_in_bytes|')) / 1048576))
done"""


@pytest.fixture(scope="module")
def cluster(release, tmp_path_factory):
    extra = "" if release == USUAL else "PrologFlags=Contain"
    with marking_cluster(tmp_path_factory.mktemp("hook"), release, extra) as running:
        # Where a running job can be shrunk, a node with no swap leaves memsw alone.
        (running.work / "limits").write_text(LIMITS.replace("memsw.", "") if release == NEWEST else LIMITS)
        yield running


def outcome(cluster, job_id):
    """The job's last state, and its marker's parts."""
    state = cluster.wait(job_id)["JobState"]
    comment = cluster.run("squeue", "-hr", "-t", "all", "-j", job_id, "-O", "admin_comment:200").stdout.strip()
    return state, comment.removeprefix(f"before {TOKEN}").removesuffix(" after")


def printed(cluster, job_id):
    assert cluster.wait(job_id)["JobState"] == "COMPLETED"
    return [int(word) for word in (cluster.work / f"slurm-{job_id}.out").read_text().split() if word.isdigit()]


def calls_for_one_job(cluster):
    found = re.search(r"REQUEST_JOB_INFO_SINGLE .* count:(\d+)", cluster.run("sdiag").stdout)
    return int(found[1]) if found else 0


def test_a_job_starts_steps_while_above_its_booking_with_one_call_in_all(cluster):
    before = calls_for_one_job(cluster)
    script = f"{holding(200, 'held')}; srun ./eat 20 0 && srun ./eat 20 0 && kill $! && touch done"
    job_id = cluster.sbatch(marked(":m300n-50:lent"), mem="50M", script=script)
    until((cluster.work / "done").exists)
    assert calls_for_one_job(cluster) == before + 1
    assert outcome(cluster, job_id) == ("COMPLETED", ":m300n-50:lent")
    assert cluster.show(job_id)["Restarts"] == "0"


def test_jobs_are_killed_at_their_owners_requests_and_loans_say_so(cluster):
    hungry = {"mem": "50M", "script": "./eat 120 0"}
    unmarked = cluster.sbatch("plain", **hungry)
    capped = cluster.sbatch(marked(":m300n-50"), **hungry)
    lent = cluster.sbatch(marked(":m100n-50:t120-5:lent:new"), **hungry)
    restored = cluster.sbatch(marked(":m50n-20:lent"), **hungry)
    in_steps = cluster.sbatch(marked(":m100n-50:lent"), "-n4", mem="50M", script="srun ./eat 120 0")
    assert outcome(cluster, unmarked) == ("OUT_OF_MEMORY", "(null)")
    assert outcome(cluster, capped) == ("OUT_OF_MEMORY", ":m300n-50")
    assert outcome(cluster, lent) == ("OUT_OF_MEMORY", ":m100n-50:t120-5:lent:over:new")
    assert outcome(cluster, restored) == ("OUT_OF_MEMORY", ":m50n-20:lent:over")
    assert outcome(cluster, in_steps)[1] == ":m100n-50:lent:over"


def test_only_the_array_task_that_passed_its_request_is_marked(cluster):
    # The last task has the array's own id.
    script = "if [ $SLURM_ARRAY_TASK_ID = 2 ]; then ./eat 120 0; else until [ -e marked ]; do sleep 0.1; done; fi"
    array = cluster.sbatch(marked(":m100n-50:lent"), "--array=1-2", mem="50M", script=script)
    assert outcome(cluster, f"{array}_2") == ("OUT_OF_MEMORY", ":m100n-50:lent:over")
    (cluster.work / "marked").touch()
    assert outcome(cluster, f"{array}_1") == ("COMPLETED", ":m100n-50:lent")


def test_borrowers_wait_on_a_closed_node_with_their_clocks_stopped_and_can_be_cancelled(cluster):
    def comment(job_id):
        return cluster.run("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%k").stdout.strip()

    unchanged = cluster.sbatch("plain", mem="500M", script=f"{waiting_for('take')}; ./eat 480 0")
    cluster.wait(unchanged, {"RUNNING"})
    # The last task has the array's own id, and the first must not be paused with it.
    script = f"touch began$SLURM_ARRAY_TASK_ID; {waiting_for('go')}; "
    script += f"if [ $SLURM_ARRAY_TASK_ID = 2 ]; then srun ./eat 400 0; else {waiting_for('take')}; fi"
    array = cluster.sbatch(marked(":m450n-20:lent"), "--array=1-2", "--comment=mine", mem="20M", script=script)
    script = f"touch began3; {waiting_for('go')}; ./grow fallocate 400 0"
    cancelled = cluster.sbatch(marked(":m450n-20:lent"), mem="20M", script=script)
    until(lambda: len(list(cluster.work.glob("began?"))) == 3)
    (cluster.work / "go").touch()
    for job_id in (f"{array}_2", cancelled):
        cluster.wait(job_id, {"SUSPENDED"})
    assert (comment(f"{array}_2"), comment(cancelled)) == (f"mine ({PAUSE_NOTE})", PAUSE_NOTE)
    assert is_closed(cluster)
    newcomer = cluster.sbatch("plain", mem="10M")
    until(lambda: cluster.show(newcomer)["Reason"] != "None")
    assert held_mib(cluster) < NODE_MIB - 450
    states = [cluster.show(job_id)["JobState"] for job_id in (unchanged, f"{array}_1", newcomer)]
    assert states == ["RUNNING", "RUNNING", "PENDING"]

    cluster.run("scancel", cancelled, user=USER)
    assert cluster.wait(cancelled)["JobState"] == "CANCELLED"
    (cluster.work / "take").touch()
    for job_id in (unchanged, f"{array}_1", f"{array}_2", newcomer):
        assert cluster.wait(job_id)["JobState"] == "COMPLETED"
    assert cluster.show(unchanged)["SuspendTime"] == "None"
    assert comment(f"{array}_2") == "mine"
    assert not is_closed(cluster)


def test_the_limit_on_rss_shows_the_request_from_the_first_moment(cluster):
    script = "ulimit -Hm; srun sh -c 'ulimit -Hm'; srun --mem=333 sh -c 'ulimit -Hm'"
    job_id = cluster.sbatch(marked(":m500n-50:lent"), mem="50M", script=script)
    assert printed(cluster, job_id) == [500 * 1024, 500 * 1024, 333 * 1024]


def test_a_job_and_its_steps_see_what_their_owner_asked_for(cluster):
    script = "echo $SLURM_MEM_PER_CPU; sh limits; srun -n1 --exact sh limits; "
    script += "srun -n2 --exact --mem-per-cpu=130 sh limits"
    per_cpu = cluster.sbatch(marked(":m200c-50:lent"), "-n3", "--mem-per-cpu=50", mem=None, script=script)
    assert sorted(printed(cluster, per_cpu)) == [200] * 3 + [260] * 4 + [600] * 6

    script = "echo $SLURM_MEM_PER_NODE; srun -n1 sh -c 'echo $SLURM_MEM_PER_NODE'; srun -n1 sh limits; "
    script += "srun -n1 --export=NONE --mem=333 /bin/sh limits; srun -n1 --mem=501 true; echo $?; "
    # Each of the two steps ends only once the other has begun.
    for own, other in ("ab", "ba"):
        script += f"srun -n1 --exact --mem=250 sh -c 'touch {own}; {waiting_for(other)}' & "
    per_node = cluster.sbatch(marked(":m500n-35:lent"), "-n2", mem="35M", script=f"{script} wait")
    assert printed(cluster, per_node)[:8] == [500, 500, 500, 500, 500, 333, 333, 500]
    assert printed(cluster, per_node)[-1] == 1
    assert printed(cluster, cluster.sbatch("plain", mem="10M", script="sh limits")) == [30, 30, 30]


@pytest.mark.parametrize("release", [NEWEST], indirect=True)
@pytest.mark.parametrize(
    ("name", "options", "shrunk_mib", "limit_mib"),
    [
        ("plain", ["--mem=400"], 60, 60),
        (marked(":m600n-400:lent"), ["--mem=400"], 60, 60),
        (marked(":m600n-400:lent"), ["--mem=400", "--mem-update=20@60"], 60, 600),
        (marked(":m300c-200:lent"), ["-c2", "--mem-per-cpu=200", "--mem-update=20@60"], 60, 600),
        (marked(":m600n-400:lent"), ["--mem=400", "--mem-update=20@60"], 39, 39),
    ],
    ids=["unchanged", "lent", "mem-update", "mem-update-per-cpu", "below-what-mem-update-gives"],
)
def test_a_shrunk_job_has_the_lower_limit_unless_it_borrows_and_has_mem_update(
    cluster, name, options, shrunk_mib, limit_mib
):
    # Each step takes back its own limit at its own moment, so the job's limit can be back before this step's.
    script = f"touch $SLURM_JOB_ID; {waiting_for('shrunk$SLURM_JOB_ID')}; for i in $(seq 100); do "
    script += f"[ $(sh limits | sort -n | tail -1) = {limit_mib} ] && break; sleep 0.2; done; sh limits; "
    # Slurm refuses a step that starts in the second of the shrink.
    script += "sleep 1; srun --mem=0 sh limits"
    job_id = cluster.sbatch(name, *options, mem=None, script=script)
    until((cluster.work / job_id).exists)
    cluster.run("scontrol", "update", f"JobId={job_id}", f"MinMemoryNode={shrunk_mib}", user=USER)
    until(lambda: f"mem={shrunk_mib}M" in cluster.show(job_id)["AllocTRES"])
    (cluster.work / f"shrunk{job_id}").touch()
    assert printed(cluster, job_id) == [limit_mib] * 6


def test_nothing_that_an_owner_writes_gains_memory(cluster, monkeypatch):
    edits = {"MinMemoryNode=40": 40, "MinMemoryCPU=50": 100}
    held = {edit: cluster.sbatch(marked(":m500n-50:lent"), "-Hn2", mem="50M", script="sh limits") for edit in edits}
    for edit, job_id in held.items():
        cluster.run("scontrol", "update", f"JobId={job_id}", edit, user=USER)
        cluster.run("scontrol", "release", job_id, user=USER)
    marker = f"{TOKEN}:m500n-50:lent"
    for name, value in {"SLURMFIT_NODE_STATE": "state", "SLURM_JOB_ADMIN_COMMENT": marker}.items():
        monkeypatch.setitem(cluster.environment, name, value)
    copied = cluster.sbatch(marker, f"--comment={marker}", mem="50M", script="sh limits")
    assert {edit: printed(cluster, job_id)[2] for edit, job_id in held.items()} == edits
    assert printed(cluster, copied) == [50, 50, 50]


def test_a_step_that_fails_to_start_leaves_its_job_limited(cluster):
    script = "srun -o /missing/file true 2>/dev/null; for i in $(seq 50); do "
    script += "[ $(sh limits | tail -1) = 50 ] && break; sleep 0.2; done; sh limits"
    assert printed(cluster, cluster.sbatch("plain", mem="50M", script=script))[-3:] == [50, 50, 50]


def test_the_controller_knows_whether_the_slurmd_that_runs_now_lends(cluster, monkeypatch):
    def lends():
        shape = Request(user=USER, partition="main")
        return read_site_limits(time.time()).allowance(shape).nodes_lend

    def doctor():
        lines = cluster.site.run("doctor", fails=None).stdout.splitlines()
        return [" ".join(line.split()) for line in lines if re.match(r"\w+ +lending", line)]

    def restart():
        started = re.compile(r"SlurmdStartTime=\S+")
        before = started.findall(node())
        time.sleep(1)
        cluster.restart_slurmd()
        until(lambda: started.findall(node()) != before, interval=0.5)

    def node():
        return cluster.run("scontrol", "show", "node").stdout

    for name in ("PATH", "SLURM_CONF"):
        monkeypatch.setenv(name, cluster.environment[name])
    assert lends()
    cluster.run("scontrol", "update", "NodeName=n1", "Comment=new fan")
    assert not lends()
    restart()
    until(lends, interval=0.5)
    assert re.search(r"Comment=new fan slurmfit_node=\d+,lends$", node(), re.MULTILINE)
    assert doctor() == ["ok lending plugin: on n1", "ok lending: in every partition"]

    # First under a running slurmd, and then with a word that an earlier slurmd left.
    word = re.search(r"slurmfit_node=\S+", node())[0]
    (cluster.etc / "plugstack.conf").write_text("")
    until(lambda: not lends(), interval=1)
    assert printed(cluster, cluster.sbatch("plain", mem="50M", script="sh limits")) == [50, 50, 50]
    restart()
    cluster.run("scontrol", "update", "NodeName=n1", f"Comment={word}")
    assert not lends()
    assert doctor() == [
        "warning lending plugin: not on n1",
        "problem lending: not in main, since no loan is known to work on n1",
    ]


def test_a_plugin_of_another_release_leaves_slurms_limits_and_once_rebuilt_it_lends_and_gives_the_same(tmp_path):
    def limits():
        jobs = [
            cluster.sbatch("plain", mem="100M", script="sh limits; srun --mem=40 sh limits"),
            cluster.sbatch("plain", "-n3", "--mem-per-cpu=70", mem=None, script="srun -n1 --exact sh limits"),
            *(cluster.sbatch("plain", mem=mem, script="sh limits") for mem in ("10M", "780M", "0")),
        ]
        return [printed(cluster, job_id) for job_id in jobs]

    def doctor():
        return cluster.site.run("doctor", fails=None).stdout

    def follow(lines, name, state):
        with (cluster.etc / name).open("a") as file:
            file.writelines(f"{line}\n" for line in lines)
        cluster.restart_slurmd()
        until(lambda: state in cluster.run("scontrol", "show", "node").stdout, interval=0.5)

    knobs = {
        "LAB_CGROUP": "AllowedRAMSpace=110 AllowedSwapSpace=50 MaxRAMPercent=95 MinRAMSpace=20",
        "LAB_GATHER": "linux",
    }
    with marking_cluster(tmp_path, USUAL, lending=False, **knobs) as cluster:
        (cluster.work / "limits").write_text(LIMITS)
        from_slurm = limits()
        directory = cluster.site.directory / "new/plugin"
        output = cluster.site.run("node", "install", directory, "--slurm-prefix", prefix_of(NEWEST)).stdout
        (include,) = [line.strip() for line in output.splitlines() if line.startswith("  ")]
        follow([include], "plugstack.conf", "State=IDLE ")
        job_id = cluster.sbatch("plain", mem="100M", script="sh limits")
        assert printed(cluster, job_id) == from_slurm[0][:3]
        script = f"{waiting_for('lends')}; srun sh limits"
        earlier = cluster.sbatch("plain", mem="100M", script=script)
        cluster.wait(earlier, {"RUNNING"})
        cluster.site.run("node", "install", directory)
        follow([], "plugstack.conf", ",no_agent")
        assert "Start slurmfit-agent" in doctor()
        configure_advice(cluster)
        start_agent(cluster.site)
        until(lambda: ",lends" in cluster.run("scontrol", "show", "node").stdout, interval=0.5)
        assert "lending: in every partition" in doctor()
        (cluster.work / "lends").touch()
        assert printed(cluster, earlier) == from_slurm[0][:3]
        borrower = cluster.sbatch(marked(":m400n-100:lent"), mem="100M", script="sh limits")
        assert printed(cluster, borrower) == [440, 640, 440]

        # As an earlier release had it set up. Every limit is then the plugin's own.
        cluster.site.run("node", "install", directory, "--min-ram-space=20")
        follow([f"MinRAMSpace={NODE_MIB}"], "cgroup.conf", ",lends")
        assert limits() == from_slurm


def test_slurm_is_upgraded_under_a_job_that_borrows(tmp_path):
    with marking_cluster(tmp_path, USUAL) as cluster:
        newer, script = prefix_of(NEWEST), f"{holding(200, 'held')}; {waiting_for('upgraded')}"
        script += f"; {newer}/bin/srun --mem=400M ./eat 100 0 && kill $!"
        running = cluster.sbatch(marked(":m400n-100:lent"), mem="100M", script=script)
        queued = cluster.sbatch(marked(":m400n-100:lent"), "-H", mem="100M", script="./eat 300 0")
        until((cluster.work / "held").exists)
        # As the node package does before slurmd starts.
        cluster.site.run("node", "install", cluster.site.directory, "--slurm-prefix", newer)
        cluster.upgrade(NEWEST)
        until(lambda: "Version=26.05" in cluster.run("scontrol", "show", "node").stdout, interval=0.5)
        (cluster.work / "upgraded").touch()
        cluster.run("scontrol", "release", queued)
        assert [outcome(cluster, job_id) for job_id in (running, queued)] == [("COMPLETED", ":m400n-100:lent")] * 2
