"""What the epilog does alone. Every job here runs for real, and the slow ones are started together."""

import os
import shutil
import signal
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from feature_store.marker import new_token
from tests.support.cluster import OLDEST, OTHER_USER, USER, Cluster, kind
from tests.support.waiting import needs, until

AS_ASKED = ("8G", "02:00:00")
MEMORY_CAP, TIME_CAP = ":m8192n-50", ":t120-1"
HUNGRY = "./eat 200 0"
COUNTED = "echo run >>runs.$SLURM_JOB_ID"
SETTINGS = {
    "mode": "enforce",
    "require_guardian": False,
    "burst": 20,
    "guardian": {"interval": "0:02"},
    "time": {"floor": "1:00"},
    "memory": {"max_killed": 0.5, "max_core_hours_lost": 0.5},
}
# A site's own epilog around ours, at which a test can stop a job by its name.
WRAPPER = """#!/bin/sh
export PATH=/usr/bin:/bin TMPDIR={work}/tmp
stop() {{ touch "{work}/at.$1.$SLURM_JOB_ID"; while [ -e "{work}/stop.$1.$SLURM_JOB_NAME" ]; do sleep 0.1; done; }}
stop before
[ "$SLURM_JOB_NAME" = overlooked ] || {site}/slurmfit-epilog 2>>{work}/epilog.log
stop after
"""


@pytest.fixture(scope="module")
def running(release, tmp_path_factory):
    wrapper = tmp_path_factory.mktemp("epilog") / "site-epilog"
    wrapper.touch(0o755)
    extra = f"EpilogSlurmctld={wrapper}\nKillWait=8\nPrologFlags=Contain\n"
    extra += "" if release == OLDEST else "SlurmctldParameters=enable_stepmgr"
    with Cluster(extra, epilog=False, release=release, **SETTINGS) as cluster:
        wrapper.write_text(WRAPPER.format(work=cluster.work, site=cluster.site.directory))
        cluster.site.state.create()
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()
    assert "Traceback" not in (running.work / "epilog.log").read_text()


def capped(cluster, name, script, *options, caps=MEMORY_CAP):
    """A held job, as the hook leaves one that asked for 8G and two hours."""
    minutes = caps.partition(":t120-")[2] or "120"
    job_id = cluster.sbatch(name, "-H", *options, script=script, mem="50" if ":m" in caps else "8G", time=minutes)
    marker = f"slurmfit:{new_token(time.time())}:{int(job_id):016x}{caps}"
    cluster.run("scontrol", "update", f"JobId={job_id}", f"AdminComment=site note {marker}")
    return job_id


def release_jobs(cluster, *job_ids):
    cluster.run("scontrol", "release", ",".join(job_ids))


def on_task(number, script):
    return f"if [ $SLURM_ARRAY_TASK_ID = {number} ]; then {script}; fi"


def after(cluster, dependency, *options):
    return cluster.sbatch("next", f"--dependency={dependency}", "--kill-on-invalid-dep=yes", *options, mem="100")


def ends(cluster, *job_ids):
    """How each job ended, and how often it was requeued."""
    jobs = [cluster.wait(job_id, timeout=240) for job_id in job_ids]
    return [(job["JobState"], int(job["Restarts"])) for job in jobs]


RAN, RERAN, NEVER_RAN = ("COMPLETED", 0), ("COMPLETED", 1), ("CANCELLED", 0)


@contextmanager
def stopped(cluster, when, name):
    """Holds the jobs of that name before or after slurmfit's epilog. Gives a function that waits for one."""
    flag = cluster.work / f"stop.{when}.{name}"
    flag.touch()
    try:
        yield lambda job_id: until(lambda: (cluster.work / f"at.{when}.{cluster.show(job_id)['JobId']}").exists(), 120)
    finally:
        flag.unlink()


def signal_slurmdbd(cluster, number):
    os.kill(int((cluster.directory / "run/slurmdbd.lab").read_text()), number)


def runs_of(cluster, job_id):
    return len((cluster.work / f"runs.{cluster.show(job_id)['JobId']}").read_text().split())


def test_an_array_a_hang_a_killed_step_and_an_early_signal_cost_nothing_with_every_daemon_dead(cluster):
    kinds = [*(kind(name, uses_s=15) for name in ("sweep", "step", "warned")), kind("hang", asked_s=60, uses_s=15)]
    server = cluster.site.learn(300, kinds).serve()
    sweep = cluster.sbatch("sweep", "-H", "--array=1-3", script=on_task(2, "./eat 1500 1"))
    hang = cluster.sbatch("hang", "-H", script="./eat 1500 1 || sleep 7000", time="1")
    step = cluster.sbatch("step", "-H", script="srun ./eat 1500 1 && touch step.done; true")
    script = "trap 'exit 0' USR1; sleep 45 & wait; touch warned.done"
    warned = cluster.sbatch("warned", "-H", "--signal=B:USR1@600", "--mail-user=s3cret", script=script)
    server.stop(signal.SIGKILL)
    assert all(cluster.limits(job_id)[0] != "8G" for job_id in (sweep, hang, step))
    assert cluster.limits(warned)[1] == "00:01:00"
    slow = capped(cluster, "slow", on_task(1, '[ "$SLURM_RESTART_COUNT" ] || sleep 200'), "-a1-2", caps=TIME_CAP)
    parents = (sweep, hang, step, warned, slow)
    on_success, on_failure = (
        [after(cluster, f"{how}:{parent}") for parent in parents] for how in ("afterok", "afternotok")
    )
    release_jobs(cluster, *parents)

    assert ends(cluster, f"{sweep}_2", step, warned, hang, f"{slow}_1") == [RERAN] * 5
    assert ends(cluster, *on_success, *on_failure) == [RAN] * 5 + [NEVER_RAN] * 5
    assert ends(cluster, f"{sweep}_1", f"{sweep}_3", f"{slow}_2") == [RAN] * 3
    assert (cluster.limits(warned), cluster.limits(hang)) == (AS_ASKED, ("8G", "00:01:00"))
    assert sorted(path.name for path in cluster.work.glob("*.done")) == ["step.done", "warned.done"]
    kept = [cluster.work / "epilog.log", *cluster.site.state.journal.iterdir()]
    assert not any(b"s3cret" in path.read_bytes() for path in kept)


def test_only_a_signal_that_a_cap_can_have_brought_forward_leads_to_a_rerun(cluster):
    not_due = capped(cluster, "a", "true", "--signal=USR1@60", caps=":t120-10")
    due_anyway = capped(cluster, "b", "true", "--signal=USR1@7200", caps=":t120-10")
    memory_only = capped(cluster, "c", "true", "--signal=USR1@7000")
    no_signal = capped(cluster, "d", "srun --signal=USR1@600 true", caps=TIME_CAP)
    script = '[ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 100; }'
    requeues_itself = capped(cluster, "e", script, "--signal=B:USR1@600", caps=TIME_CAP)
    release_jobs(cluster, not_due, due_anyway, memory_only, no_signal, requeues_itself)
    assert ends(cluster, not_due, due_anyway, memory_only, no_signal) == [RAN] * 4
    until(lambda: cluster.limits(requeues_itself) == AS_ASKED)


def test_every_form_of_dependency_on_a_rescued_array_ends_as_it_would_have(cluster):
    array = capped(cluster, "array", on_task(3, HUNGRY), "--array=1-3")
    gate, failing = cluster.sbatch("gate", "-H"), cluster.sbatch("failing", script="false")
    also_gate = after(cluster, f"afterok:{array}:{gate},singleton", "-J", "single")
    either = after(cluster, f"afterok:{failing}?afterok:{array}?afterok:{gate}")
    gate_instead = after(cluster, f"afternotok:{array}?afterok:{gate}")
    tasks, longer = after(cluster, f"afterok:{array}", "-a1-3%2"), after(cluster, f"aftercorr:{array}", "-a3-4")
    edited = after(cluster, f"afterok:{array}", "-a1-2")
    cluster.run("scontrol", "update", f"JobId={edited}_1", f"Dependency=afterok:{array}:{gate}")
    held = after(cluster, f"afterok:{array}", "-H")
    with stopped(cluster, "before", "array") as reached:
        release_jobs(cluster, array)
        # Their epilogs then run side by side.
        for task in (1, 2, 3):
            reached(f"{array}_{task}")
    free = [either, *(f"{tasks}_{task}" for task in (1, 2, 3)), f"{longer}_3", f"{longer}_4", f"{edited}_2"]
    assert ends(cluster, f"{array}_3", *free) == [RERAN] + [RAN] * len(free)
    assert all(cluster.show(job_id)["StartTime"] >= cluster.show(f"{array}_3")["EndTime"] for job_id in free)
    waiting = (also_gate, gate_instead, f"{edited}_1", held)
    assert [cluster.show(job_id)["JobState"] for job_id in waiting] == ["PENDING"] * 4
    release_jobs(cluster, gate, held)
    assert ends(cluster, *waiting) == [RAN] * 4


def test_an_array_that_would_have_failed_anyway_still_fails(cluster):
    fails = capped(cluster, "fails", f"{on_task(1, 'exit 1')}; {on_task(2, HUNGRY)}", "--array=1-2")
    cut = capped(cluster, "cut", on_task(1, HUNGRY), "--array=1-3")
    retried = capped(cluster, "retried", on_task(1, '[ "$SLURM_RESTART_COUNT" ]'), "--array=1-2")
    cluster.run("scancel", f"{cut}_3", user=USER)
    on_success, on_failure = (
        [after(cluster, f"{how}:{array}") for array in (fails, cut, retried)] for how in ("afterok", "afternotok")
    )
    release_jobs(cluster, fails, cut, f"{retried}_1")
    assert ends(cluster, f"{retried}_1") == [("FAILED", 0)]
    cluster.run("scontrol", "requeue", f"{retried}_1", user=USER)
    cluster.run("scontrol", "update", f"JobId={retried}_1", "StartTime=now+2")
    release_jobs(cluster, f"{retried}_2")
    assert ends(cluster, f"{fails}_2", f"{cut}_1", f"{retried}_1") == [RERAN] * 3
    assert ends(cluster, *on_success, *on_failure) == [NEVER_RAN] * 3 + [RAN] * 3


def test_cancelled_stays_cancelled_whenever_the_owner_cancels(cluster):
    while_running = capped(cluster, "running", f"{COUNTED}; srun {HUNGRY}; touch killed; sleep 200")
    before, by_stranger = (capped(cluster, "early", f"{COUNTED}; {HUNGRY}") for _ in range(2))
    array, ranged = (capped(cluster, "early", f"{COUNTED}; {HUNGRY}", "--array=1-2") for _ in range(2))
    signalled = capped(cluster, "early", f"{COUNTED}; trap '' USR2; scancel -b -s USR2 $SLURM_JOB_ID; {HUNGRY}")
    requeued = capped(cluster, "requeued", f"{COUNTED}; {HUNGRY}")
    tasks = [f"{job_id}_{task}" for job_id in (array, ranged) for task in (1, 2)]
    with stopped(cluster, "before", "early") as at_start, stopped(cluster, "after", "requeued") as at_end:
        release_jobs(cluster, while_running, before, by_stranger, array, ranged, signalled, requeued)
        until((cluster.work / "killed").exists)
        for job_id in (before, by_stranger, *tasks):
            at_start(job_id)
        at_end(requeued)
        for target in (while_running, before, array, f"{ranged}_[2-3]", requeued):
            cluster.run("scancel", target, user=USER, check=False)
        cluster.run("scancel", by_stranger, user=OTHER_USER, check=False)
    cancelled = (while_running, before, requeued, *tasks[:2], tasks[3])
    assert [state for state, _ in ends(cluster, *cancelled)] == ["CANCELLED"] * 6
    assert ends(cluster, by_stranger, signalled, tasks[2]) == [RERAN] * 3
    assert [runs_of(cluster, job_id) for job_id in cancelled] == [1] * 6


def test_the_epilog_outwaits_slow_accounting_and_heeds_a_cancel_meanwhile(cluster):
    kept, cancelled = (capped(cluster, "slowly", f"{COUNTED}; srun {HUNGRY}; srun false; true") for _ in range(2))
    with stopped(cluster, "before", "slowly") as reached:
        release_jobs(cluster, kept, cancelled)
        reached(kept), reached(cancelled)
        signal_slurmdbd(cluster, signal.SIGSTOP)
    try:
        time.sleep(3)
        cluster.run("scancel", cancelled, user=USER)
    finally:
        signal_slurmdbd(cluster, signal.SIGCONT)
    assert ends(cluster, kept, cancelled) == [RERAN, ("CANCELLED", 1)]
    assert runs_of(cluster, cancelled) == 1


def test_the_guardian_sees_the_same_kills_and_does_not_hide_an_early_signal(cluster):
    script = '[ "$SLURM_RESTART_COUNT" ] && exit; trap "touch got.signal; sleep 10; exit 0" USR1; sleep 200 & wait'
    warned = capped(cluster, "warned", script, "--signal=B:USR1@600", caps=TIME_CAP)
    step, cancelled = (capped(cluster, "overlooked", f"{COUNTED}; srun {HUNGRY}; true") for _ in range(2))
    release_jobs(cluster, warned, step, cancelled)
    assert ends(cluster, step, cancelled) == [RAN] * 2
    cluster.run("scancel", cancelled, user=USER, check=False)
    until((cluster.work / "got.signal").exists)
    guardian = cluster.site.start("guard")
    try:
        until(lambda: [cluster.show(job_id)["Restarts"] for job_id in (warned, step, cancelled)] == ["1"] * 3)
        assert ends(cluster, warned, step, cancelled) == [RERAN, RERAN, ("CANCELLED", 1)]
    finally:
        guardian.stop(signal.SIGKILL)
    assert runs_of(cluster, cancelled) == 1


@contextmanager
def full_file_system(cluster, directory):
    directory.mkdir(exist_ok=True)
    if cluster.run("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", directory, check=False).returncode:
        pytest.skip("needs to mount a tmpfs")
    try:
        with suppress(OSError):
            (directory / "filler").write_bytes(bytes(2**17))
        assert shutil.disk_usage(directory).free == 0
        yield directory
    finally:
        cluster.run("umount", "--lazy", directory)


def test_guarding_and_rescuing_need_no_disk_space(cluster, monkeypatch):
    needs("mount", "umount")
    with ExitStack() as stack:
        temporary = stack.enter_context(full_file_system(cluster, cluster.work / "tmp"))
        stack.enter_context(full_file_system(cluster, cluster.site.state.root))
        monkeypatch.setitem(cluster.environment, "TMPDIR", str(temporary))
        stack.callback(cluster.site.start("guard").wait_for("guarding").stop, signal.SIGKILL)
        long = capped(cluster, "long", "sleep 300", caps=TIME_CAP)
        array = capped(cluster, "hungry", on_task(1, f"srun {HUNGRY}"), "--array=1-2")
        dependent = after(cluster, f"afterok:{array}")
        release_jobs(cluster, long, array)
        assert ends(cluster, f"{array}_1", dependent) == [RERAN, RAN]
        until(lambda: cluster.limits(long)[1] == "00:07:00")
        assert cluster.show(long)["Restarts"] == "0"


def test_tasks_that_the_controller_has_forgotten_count_too(cluster):
    conf = cluster.etc / "slurm.conf"
    with ExitStack() as stack:
        stack.callback(cluster.run, "scontrol", "reconfigure")
        stack.callback(conf.write_text, conf.read_text())
        conf.write_text(conf.read_text() + "MinJobAge=2\n")
        cluster.run("scontrol", "reconfigure")
        wait = on_task(3, "until [ -e forgotten ]; do sleep 1; done")
        good = capped(cluster, "good", f"{on_task(1, HUNGRY)}; {wait}", "--array=1-3")
        bad = capped(cluster, "bad", f"{on_task(1, HUNGRY)}; {on_task(2, 'exit 1')}; {wait}", "--array=1-3")
        for name, array in (("good", good), ("bad", bad)):
            for how in ("afterok", "afternotok"):
                after(cluster, f"{how}:{array}", f"--output=went.{name}.{how}")
        release_jobs(cluster, good, bad)

        def queued(*options):
            return set(cluster.run("squeue", "-hr", "-o", "%i", *options).stdout.split())

        until(lambda: queued("-t", "all", "-n", "good,bad") == {f"{good}_3", f"{bad}_3"}, 200, 1)
        (cluster.work / "forgotten").touch()
        until(lambda: not queued("-n", "next"), 120, 1)
    assert sorted(path.name for path in cluster.work.glob("went.*")) == ["went.bad.afternotok", "went.good.afterok"]


def test_with_slurmdbd_down_what_the_controller_shows_is_still_rescued(cluster):
    """Last, because slurmdbd stays down."""
    signal_slurmdbd(cluster, signal.SIGKILL)
    killed, fine = capped(cluster, "a", HUNGRY), capped(cluster, "b", "true")
    cancelled = capped(cluster, "c", f"srun {HUNGRY}; touch killed.too; sleep 200")
    steps = [capped(cluster, "d", f"srun {HUNGRY}{end}") for end in ("", "; true") if cluster.release == OLDEST]
    release_jobs(cluster, killed, fine, cancelled, *steps)
    until((cluster.work / "killed.too").exists)
    cluster.run("scancel", "--name=c", user=USER)
    for job_id in steps:
        until(lambda job_id=job_id: cluster.show(job_id)["Restarts"] == "1", 120, 0.5)
    assert ends(cluster, killed, *steps, fine, cancelled) == [RERAN] * (1 + len(steps)) + [RAN, ("CANCELLED", 0)]
