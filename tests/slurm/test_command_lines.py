"""--signal and --deadline on the command line, which the hook cannot see."""

import signal
from itertools import chain

import pytest

from feature_store.db.schema import decisions
from feature_store.db.store import Store
from tests.support.cluster import USER, Cluster, kind
from tests.support.exports import read
from tests.support.waiting import until

SIGNAL = "--signal=B:USR1@600"
KINDS = (
    *(kind(name) for name in ("warned", "sweep", "allowed", "plain", "started", "early")),
    *(kind(name, uses_s=9000) for name in ("due", "slow")),
)
SETTINGS = {
    "mode": "enforce",
    "burst": 20,
    "require_guardian": False,
    "guardian": {"interval": "0:01"},
    "rule": [{"match": {"name": "allowed"}, "exempt": {"signal": False}}],
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(**SETTINGS) as cluster:
        cluster.site.learn(500, KINDS).serve()
        cluster.guardian = cluster.site.start("guard").wait_for("guarding")
        until(cluster.site.state.heartbeat.exists)
        yield cluster


def changed(cluster, name, *options, **more):
    job_id = cluster.sbatch(name, *options, **more)
    assert "time 02:00:00 ->" in cluster.notice, cluster.site.run("log").stdout
    return job_id


def events(cluster, job_id):
    return " ".join(cluster.site.json("explain", job_id)[0]["events"])


def next_reason(cluster, name, *options):
    cluster.sbatch(name, "-H", *options)
    return cluster.site.json("log")[-1]["reason"]


def test_a_job_with_a_signal_gets_its_time_back_and_its_family_keeps_it(cluster):
    untouched = [changed(cluster, "allowed", "-H", SIGNAL), changed(cluster, "plain", "-H")]
    tasks = changed(cluster, "sweep", "-H", "--array=1-3", SIGNAL)
    job_id = changed(cluster, "warned", "-H", "--comment=hunter2\n1|2|\n", SIGNAL, script="sleep 35")
    until(lambda: cluster.limits(job_id)[1] == cluster.limits(f"{tasks}_2")[1] == "02:00:00")
    # Slurm sends such signals every 30 s, and this one would end the script.
    cluster.run("scontrol", "release", job_id)
    assert cluster.wait(job_id)["JobState"] == "COMPLETED"
    assert "restored: time limit 02:00:00, because it uses --signal" in events(cluster, job_id)
    assert [cluster.limits(each)[1] for each in untouched] == ["00:05:00"] * 2
    assert next_reason(cluster, "warned") == "memory:capped time:signal"
    assert next_reason(cluster, "allowed") == "capped"
    cluster.site.run("ingest")
    assert not any(b"hunter2" in path.read_bytes() for path in cluster.site.directory.rglob("*.*") if path.is_file())


def test_a_running_job_gets_its_time_back_too(cluster):
    job_id = changed(cluster, "started", "--signal=B:USR1@10", script="sleep 100")
    until(lambda: (job := cluster.show(job_id))["JobState"] == "RUNNING" and job["TimeLimit"] == "02:00:00")
    cluster.run("scancel", job_id)


def test_a_job_that_is_signalled_before_the_guardian_sees_it_is_still_rerun(cluster):
    # A handler that the hook cannot see.
    (cluster.work / "program").write_text("trap 'touch signalled' USR1; until [ -e saved ]; do sleep 1; done; exit 138")
    script = '[ -n "$SLURM_RESTART_COUNT" ] || exec sh program'
    cluster.guardian.send(signal.SIGSTOP)
    job_id = changed(cluster, "early", SIGNAL, script=script)
    until((cluster.work / "signalled").exists)
    cluster.guardian.send(signal.SIGCONT)
    until(lambda: "time:signal" in next_reason(cluster, "early"))
    (cluster.work / "saved").touch()
    until(lambda: cluster.show(job_id)["Restarts"] == "1", interval=0.5)
    assert (cluster.wait(job_id)["JobState"], cluster.limits(job_id)[1]) == ("COMPLETED", "02:00:00")


def test_a_job_with_a_deadline_loses_its_raise_and_its_family_gets_no_more(cluster):
    other, job_id = changed(cluster, "slow", "-H"), changed(cluster, "due", "-H", "--deadline=now+4hours")
    until(lambda: cluster.limits(job_id)[1] == "02:00:00")
    until(lambda: cluster.site.json("log", "-j", job_id) and "because it has a --deadline" in events(cluster, job_id))
    until(lambda: "deadline" in next_reason(cluster, "due"))
    # A raise to three hours would miss this one.
    assert cluster.wait(cluster.sbatch("due", "--deadline=now+150minutes"))["JobState"] == "COMPLETED"
    assert cluster.limits(other)[1] == "03:00:00"


def test_the_hook_and_accounting_give_a_job_the_same_family(cluster):
    (cluster.work / "sub").mkdir()
    for script, program in (("sub/fold.sh", "pw.x"), ("sub/dock.sh", "pw.x"), ("job.sh", "ph.x")):
        (cluster.work / script).write_text(f"#!/bin/sh\n: {program} --key hunter2\n")
    run_id = "3f9c1e52-7ab4-4d1e-9c0a-5be2d8f6a713"
    kinds = [
        [["--wrap", "true run1.fq --key hunter2"], ["--wrap=cd \"/tmp\" && N='a' /bin/true é.fq", "-p", "main"]],
        [["--wrap=false\necho done"], ["-J", "job7", "--wrap", "srun -n 1 false | echo"]],
        [["sub/fold.sh", "hunter2"], ["-J", "17", "--requeue", "-c", "1", cluster.work / "sub/fold.sh"]],
        [["-Jtest", "sub/dock.sh"]],
        [["job.sh"]],
        [["-J", run_id, "--comment", f"rule_pass1_wildcards_{sample}", "--wrap=true"] for sample in ("a", "b")],
        [["-J", run_id, "--comment=rule_pass2", "--wrap=true"]],
        [["-J", 'say "日本"__a_', "job.sh"]],
    ]
    ids = [
        [cluster.run("sbatch", "--parsable", "--mem=9", *each, user=USER).stdout.strip() for each in kind]
        for kind in kinds
    ]
    every = list(chain(*ids))
    cluster.site.run("log")
    with Store(cluster.site.config.database_url).transaction() as connection:
        decided = connection.execute(decisions.select().order_by(decisions.c.time)).all()[-len(every) :]
    by_hook = {job_id: decision.family for job_id, decision in zip(every, decided, strict=True)}
    assert [len({by_hook[job_id] for job_id in kind}) for kind in ids] == [1] * len(kinds)
    assert len(set(by_hook.values())) == len(kinds)

    # Without the marker and the comment, as for the jobs from before slurmfit.
    def unmarked():
        columns = "JobID,User,State,Start,End,JobName,SubmitLine"
        export = cluster.run("sacct", "-P", "--delimiter=\x1f", "-j", ",".join(every), "-o", columns).stdout
        return "COMPLETED" in export and len(runs := read(export).runs) == len(every) and runs

    assert {run.job_id: run.family for run in until(unmarked)} == by_hook

    def scripts():
        cluster.site.run("ingest")
        cluster.site.run("jobs", "--parquet", "jobs.parquet")
        found = {run.job_id: run.script for run in read((cluster.site.directory / "jobs.parquet").read_bytes()).runs}
        return all(map(found.get, every)) and found

    found = until(scripts)
    assert found[ids[2][0]] == found[ids[3][0]] != found[ids[4][0]]
    assert not any(b"hunter2" in path.read_bytes() for path in cluster.site.directory.rglob("*.*") if path.is_file())
