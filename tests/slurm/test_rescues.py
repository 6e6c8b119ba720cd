"""What the epilog does alone. Every job here runs for real, and the slow ones are started together."""

import os
import shutil
import signal
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from feature_store.journal.segments import drain
from feature_store.marker import new_token
from tests.support.cluster import OTHER_USER, SLURM_USER, USER, USUAL, Cluster, kind
from tests.support.site import Site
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
def running(release):
    with Site() as own:
        wrapper = own.write("site-epilog", "")
        wrapper.chmod(0o755)
        extra = f"EpilogSlurmctld={wrapper}\nKillWait=8\nPrologFlags=Contain\n"
        with Cluster(extra, epilog=False, release=release, **SETTINGS) as cluster:
            wrapper.write_text(WRAPPER.format(work=cluster.work, site=cluster.site.directory))
            yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()
    assert "Traceback" not in (running.work / "epilog.log").read_text()


def capped(cluster, name, script, *options, caps=MEMORY_CAP, signal=None, user=USER):
    """A held job, as the hook leaves one that asked for 8G and two hours."""
    minutes = caps.partition(":t120-")[2] or "120"
    options = ("-H", *["--input=/dev/./null"] * (":m" in caps), *options, *([f"--signal={signal}"] if signal else []))
    job_id = cluster.sbatch(name, *options, script=script, mem="50" if ":m" in caps else "8G", time=minutes, user=user)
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
    jobs = [cluster.wait(job_id) for job_id in job_ids]
    return [(job["JobState"], int(job["Restarts"])) for job in jobs]


RAN, RERAN, NEVER_RAN = ("COMPLETED", 0), ("COMPLETED", 1), ("CANCELLED", 0)


@contextmanager
def stopped(cluster, when, name):
    """Holds the jobs of that name before or after slurmfit's epilog. Gives a function that waits for one."""
    flag = cluster.work / f"stop.{when}.{name}"
    flag.touch()
    try:
        yield lambda job_id: until(lambda: (cluster.work / f"at.{when}.{cluster.show(job_id)['JobId']}").exists())
    finally:
        flag.unlink()


def signal_slurmdbd(cluster, number):
    os.kill(int((cluster.directory / "run/slurmdbd.lab").read_text()), number)


def runs_of(cluster, job_id):
    return len((cluster.work / f"runs.{cluster.show(job_id)['JobId']}").read_text().split())


def events_of(cluster, job_id):
    records = []
    drain(cluster.site.state.journal, lambda batch: records.extend(batch) or {}, peek=True)
    cluster.events = getattr(cluster, "events", []) + [each for each in records if hasattr(each, "kind")]
    return {(each.kind, each.detail) for each in cluster.events if each.job_id == job_id}


def test_an_array_a_hang_a_killed_step_and_an_early_signal_cost_nothing_with_every_daemon_dead(cluster):
    kinds = [*(kind(name, uses_s=15) for name in ("sweep", "step", "warned")), kind("hang", asked_s=60, uses_s=15)]
    server = cluster.site.learn(300, kinds).serve()
    sweep = cluster.sbatch("sweep", "-H", "--array=1-3", script=on_task(2, "./eat 1500 1"))
    hang = cluster.sbatch("hang", "-H", script="./eat 1500 1 || sleep 7000", time="1")
    step = cluster.sbatch("step", "-H", script="srun ./eat 1500 1 && touch step.done; true")
    script = '[ "$SLURM_RESTART_COUNT" ] || sleep 45; touch warned.done'
    warned = cluster.sbatch("warned", "-H", "--signal=B:USR1@600", "--mail-user=s3cret", "--mem=1G", script=script)
    script = "trap 'exit 0' USR1; sleep 45 & wait; touch caught.done"
    caught = cluster.sbatch("warned", "-H", "--signal=B:USR1@600", script=script)
    server.stop(signal.SIGKILL)
    assert all(cluster.limits(job_id)[0] != "8G" for job_id in (sweep, hang, step))
    assert (cluster.limits(warned)[1], cluster.limits(caught)[1]) == ("00:01:00", "02:00:00")
    slow = capped(cluster, "slow", on_task(1, '[ "$SLURM_RESTART_COUNT" ] || sleep 200'), "-a1-2", caps=TIME_CAP)
    only_time = capped(
        cluster, "e", script='[ "$SLURM_RESTART_COUNT" ] || sleep 45', caps=TIME_CAP, signal="B:USR1@600"
    )
    parents = (sweep, hang, step, warned, slow, only_time)
    on_success, on_failure = (
        [after(cluster, f"{how}:{parent}") for parent in parents] for how in ("afterok", "afternotok")
    )
    release_jobs(cluster, *parents, caught)

    assert ends(cluster, f"{sweep}_2", step, warned, hang, f"{slow}_1", only_time) == [RERAN] * 6
    assert ends(cluster, *on_success, *on_failure) == [RAN] * 6 + [NEVER_RAN] * 6
    assert ends(cluster, f"{sweep}_1", f"{sweep}_3", f"{slow}_2", caught) == [RAN] * 4
    assert (cluster.limits(only_time), cluster.limits(hang)) == (AS_ASKED, ("8G", "00:01:00"))
    assert sorted(path.name for path in cluster.work.glob("*.done")) == ["caught.done", "step.done", "warned.done"]
    kept = [cluster.work / "epilog.log", *cluster.site.state.journal.iterdir()]
    assert not any(b"s3cret" in path.read_bytes() for path in kept)


def test_any_failure_under_a_memory_cap_is_rerun_once_as_asked(cluster):
    helper = '[ "$(printenv SLURM_MEM_PER_NODE)" -gt 1000 ]'
    mended = [
        capped(cluster, "a", f"{COUNTED}; {script}")
        for script in (helper, f"{helper} || kill -SEGV $$", f"{helper} || srun false; true", HUNGRY)
    ]
    hopeless = capped(cluster, "b", f"{COUNTED}; exit 3")
    dependents = [after(cluster, f"afterok:{job_id}") for job_id in mended]
    on_failure = after(cluster, f"afternotok:{hopeless}")
    release_jobs(cluster, *mended, hopeless)
    assert ends(cluster, *dependents, on_failure) == [RAN] * 5
    assert ends(cluster, *mended, hopeless) == [RERAN] * 4 + [("FAILED", 1)]
    assert [runs_of(cluster, job_id) for job_id in (*mended, hopeless)] == [2] * 5
    assert ("rerun", "failed under its memory cap; rerun with memory 8G") in events_of(cluster, mended[0])
    assert ("rescued", "killed by its memory cap; rerun with memory 8G") in events_of(cluster, mended[3])


def test_the_output_holds_what_a_requeue_leaves_and_the_comment_says_why(cluster):
    script = f"echo run $SLURM_RESTART_COUNT; exec 2>/dev/null; {HUNGRY} && echo row"
    table = capped(cluster, "table", script, "-o", "table.csv", "--comment=mine")
    kept = capped(cluster, "table", script, "-o", "kept.log", "-e", "/dev/null", "--open-mode=append")
    reader = cluster.sbatch("next", f"--dependency=afterok:{table}", "-o", "read", script="cat table.csv", mem="100")
    release_jobs(cluster, table, kept)
    assert ends(cluster, table, kept, reader) == [RERAN, RERAN, RAN]
    assert (cluster.work / "read").read_text() == "run 1\nrow\n"
    assert (cluster.work / "kept.log").read_text() == "run\nrun 1\nrow\n"
    assert not list(cluster.work.glob("*slurmfit*"))
    comment = cluster.run("squeue", "-h", "-t", "all", "-j", table, "-o", "%k").stdout
    assert comment == "mine (slurmfit reran this job as you asked for it: killed by its memory cap)\n"


def test_no_other_job_is_rerun(cluster):
    fails_under_time_cap = capped(cluster, "a", "exit 1", caps=TIME_CAP)
    crashes_under_time_cap = capped(cluster, "a", "kill -SEGV $$", caps=":t120-10", signal="USR1@60")
    ends_before_its_signal = capped(cluster, "b", "true", caps=TIME_CAP, signal="USR1@600")
    told_to_stop = capped(cluster, "c", "scancel --batch --signal=TERM $SLURM_JOB_ID; sleep 100")
    owners_figure = capped(cluster, "d", HUNGRY, caps=":m8192n-50:l8192n")
    cluster.run("scontrol", "update", f"JobId={owners_figure}", "MinMemoryNode=57", user=USER)
    leaves_a_step = capped(cluster, "d", "srun sleep 100 & sleep 2")
    script = '[ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 100; }'
    requeues_itself = capped(cluster, "e", script, caps=MEMORY_CAP + TIME_CAP)
    once = (fails_under_time_cap, crashes_under_time_cap, ends_before_its_signal, told_to_stop, owners_figure)
    release_jobs(cluster, *once, requeues_itself, leaves_a_step)
    assert ends(cluster, leaves_a_step) == [RAN]
    assert ends(cluster, *once) == [("FAILED", 0), ("FAILED", 0), RAN, ("FAILED", 0), ("OUT_OF_MEMORY", 0)]
    until(lambda: cluster.limits(requeues_itself) == AS_ASKED)


def test_a_rerun_gets_what_is_left_before_its_deadline(cluster):
    job_id = capped(cluster, "due", HUNGRY, "--deadline=now+30minutes", caps=MEMORY_CAP + ":t120-5")
    release_jobs(cluster, job_id)
    assert ends(cluster, job_id) == [RERAN]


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
    retried = capped(cluster, "retried", on_task(1, '[ "$SLURM_RESTART_COUNT" ]'), "--array=1-2", caps=TIME_CAP)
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


def test_a_job_that_is_cancelled_while_it_runs_stays_cancelled_whatever_failed_before(cluster):
    scripts = (f"srun {HUNGRY}", "srun false", f"{HUNGRY}", "srun false; trap '' TERM")
    jobs = [capped(cluster, "running", f"{COUNTED}; {each}; touch up.$SLURM_JOB_ID; sleep 200") for each in scripts]
    release_jobs(cluster, *jobs)
    until(lambda: all((cluster.work / f"up.{job_id}").exists() for job_id in jobs))
    cluster.run("scancel", "--name=running", user=USER)
    assert ends(cluster, *jobs) == [NEVER_RAN] * 4


@pytest.mark.parametrize("selection", ["--user", "--name", "array"])
def test_a_wide_scancel_that_comes_as_a_job_ends_is_not_followed_by_a_rerun(cluster, selection):
    script = f"{COUNTED}; {on_task(1, f'{HUNGRY}; exit')}; sleep 200"
    array, strangers = capped(cluster, "early", script, "-a1-3%2"), capped(cluster, "early", HUNGRY, user=OTHER_USER)
    with stopped(cluster, "before", "early") as at_start:
        release_jobs(cluster, array, strangers)
        at_start(f"{array}_1"), at_start(strangers)
        time.sleep(1)
        target = {"--user": f"--user={USER}", "--name": "--name=early", "array": array}[selection]
        cluster.run("scancel", target, user=USER, check=False)
    assert [state for state, _ in ends(cluster, f"{array}_1", strangers)] == ["CANCELLED", "COMPLETED"]
    assert runs_of(cluster, f"{array}_1") == 1


def test_neither_another_tasks_scancel_nor_a_forged_log_line_costs_a_job_its_rerun(cluster):
    array = capped(cluster, "early", f"{on_task(1, f'{HUNGRY}; exit')}; sleep 200", "-a1-3")
    with stopped(cluster, "before", "early") as at_start:
        release_jobs(cluster, array)
        at_start(f"{array}_1")
        cluster.run("scancel", f"{array}_2", user=USER)
        line = f"\n _slurm_rpc_kill_job: REQUEST_KILL_JOB JobId={array} uid 0\n"
        forger = cluster.sbatch("x", "-H", user=OTHER_USER)
        cluster.run("scontrol", "update", f"JobId={forger}", f"JobName={line}", user=OTHER_USER)
        cluster.run("scancel", forger, user=OTHER_USER)
    assert ends(cluster, f"{array}_1") == [RERAN]


def test_the_epilog_does_not_wait_for_slow_accounting_so_a_scancel_by_name_finds_the_job(cluster):
    script = f"{COUNTED}; srun {HUNGRY}; srun false; true"
    kept, cancelled = capped(cluster, "kept", script), capped(cluster, "dropped", script)
    other = cluster.sbatch("other", "-H")
    signal_slurmdbd(cluster, signal.SIGSTOP)
    try:
        release_jobs(cluster, kept, cancelled)
        until(lambda: cluster.show(cancelled)["Restarts"] == "1")
        cluster.run("scancel", "--name=dropped", user=USER)
    finally:
        signal_slurmdbd(cluster, signal.SIGCONT)
    assert ends(cluster, kept, cancelled) == [RERAN, ("CANCELLED", 1)]
    assert (runs_of(cluster, cancelled), cluster.show(other)["JobState"]) == (1, "PENDING")


def test_the_guardian_records_a_kill_that_the_epilog_missed_and_does_not_hide_an_early_signal(cluster):
    script = '[ "$SLURM_RESTART_COUNT" ] && exit; trap "touch got.signal; sleep 10; exit 138" USR1; sleep 200 & wait'
    warned, missed = (
        capped(cluster, "warned", script, caps=TIME_CAP, signal="B:USR1@600"),
        capped(cluster, "overlooked", HUNGRY),
    )
    release_jobs(cluster, warned, missed)
    until((cluster.work / "got.signal").exists)
    guardian = cluster.site.start("guard")
    try:
        guardian.wait_for(f"job {missed} was not rerun")
        assert ends(cluster, warned, missed) == [RERAN, ("OUT_OF_MEMORY", 0)]
    finally:
        guardian.stop(signal.SIGKILL)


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
        for directory in (cluster.site.state.journal, cluster.site.state.harm):
            directory.mkdir()
            shutil.chown(directory, SLURM_USER)
        monkeypatch.setitem(cluster.environment, "TMPDIR", str(temporary))
        stack.callback(cluster.site.start("guard").wait_for("guarding").stop, signal.SIGKILL)
        long = capped(cluster, "long", "sleep 300", caps=TIME_CAP)
        array = capped(cluster, "hungry", on_task(1, f"srun {HUNGRY}"), "--array=1-2")
        dependent = after(cluster, f"afterok:{array}")
        release_jobs(cluster, long, array)
        assert ends(cluster, f"{array}_1", dependent) == [RERAN, RAN]
        until(lambda: cluster.limits(long)[1] == "00:07:00")
        assert cluster.show(long)["Restarts"] == "0"
        assert ("rescued", "killed by its memory cap; rerun with memory 8G") in events_of(cluster, f"{array}_1")


def test_tasks_that_the_controller_has_forgotten_count_too_however_long_slurmdbd_is_silent(cluster):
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

        until(lambda: queued("-t", "all", "-n", "good,bad") == {f"{good}_3", f"{bad}_3"}, interval=1)
        signal_slurmdbd(cluster, signal.SIGSTOP)
        stack.callback(signal_slurmdbd, cluster, signal.SIGCONT)
        (cluster.work / "forgotten").touch()
        # Only one release is made to wait out a long silence.
        time.sleep(125 if cluster.release == USUAL else 5)
        signal_slurmdbd(cluster, signal.SIGCONT)
        until(lambda: not queued("-n", "next"), interval=1)
    assert sorted(path.name for path in cluster.work.glob("went.*")) == ["went.bad.afternotok", "went.good.afterok"]


def test_with_slurmdbd_down_everything_is_still_rescued(cluster):
    """Last, because slurmdbd stays down."""
    signal_slurmdbd(cluster, signal.SIGKILL)
    killed, fine = capped(cluster, "a", HUNGRY), capped(cluster, "b", "true")
    cancelled = capped(cluster, "c", f"srun {HUNGRY}; touch killed.too; sleep 200")
    steps = [capped(cluster, "d", f"srun {HUNGRY}{end}") for end in ("", "; true")]
    array = capped(cluster, "e", on_task(1, HUNGRY), "-a1-2")
    dependents = [after(cluster, f"afterok:{parent}") for parent in (*steps, array)]
    release_jobs(cluster, killed, fine, cancelled, *steps, array)
    until((cluster.work / "killed.too").exists)
    cluster.run("scancel", "--name=c", user=USER)
    assert ends(cluster, killed, *steps, fine, cancelled) == [RERAN] * 3 + [RAN, ("CANCELLED", 0)]
    assert ends(cluster, *dependents) == [RAN] * 3
