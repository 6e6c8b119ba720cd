"""Users on a real cluster ask for advice, through MUNGE and through sbatch --predict-time."""

import http.client
import json
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.cluster import OTHER_USER, USER, USUAL, Cluster, kind, prefix_of
from tests.support.site import SLURMFIT, as_user
from tests.support.waiting import needs, until

SOURCE = Path(__file__).parents[2] / "job_submit/advice/predict_time.c"
FLAGS = ("-J", "steady", "--mem=8G", "-t", "120")


@pytest.fixture(scope="module")
def cluster():
    needs("cc", "munge", "unmunge", "setpriv")
    headers = prefix_of(USUAL) / "include"
    if not (headers / "slurm/spank.h").exists():
        pytest.skip("needs libslurm-dev")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Cluster(advice={"port": port, "requests_per_minute": 15}) as cluster:
        site = cluster.site
        site.configure(advice={"munge_socket": str(cluster.directory / "run/munge.sock")})
        site.learn(200, (kind("steady"), kind("steady", uses_mib=3000, user=OTHER_USER))).serve()
        plugin = cluster.etc / "predict_time.so"
        flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I", headers]
        subprocess.run(["cc", *flags, "-o", plugin, SOURCE], check=True)
        (cluster.etc / "plugstack.conf").write_text(f"optional {plugin} command={SLURMFIT} config={site.config_path}\n")
        cluster.service = site.start("advise").wait_for("advising")
        yield cluster


def post(cluster, route, body):
    connection = http.client.HTTPConnection("127.0.0.1", cluster.site.values["advice"]["port"], timeout=30)
    connection.request("POST", route, body)
    response = connection.getresponse()
    return response.status, json.load(response)


def sealed(cluster, user, fields):
    options = ["-S", cluster.site.values["advice"]["munge_socket"]]
    return cluster.run("munge", *options, user=user, input=json.dumps(fields)).stdout


def test_users_get_advice_on_their_own_jobs_only(cluster):
    mine, theirs = (cluster.site.json("predict", *FLAGS, user=user)[0] for user in (USER, OTHER_USER))
    assert (mine["user"], theirs["user"]) == (USER, OTHER_USER)
    assert mine["likely_memory_mib"] < 300 < 2500 < theirs["likely_memory_mib"]
    assert "--user is for admins" in cluster.site.refusal("predict", "--user", OTHER_USER, *FLAGS, user=USER)
    assert (
        post(cluster, "/v1/predict", sealed(cluster, USER, {"user": OTHER_USER, "name": "steady"}))[1]["result"]["user"]
        == USER
    )


def test_users_can_have_only_their_own_jobs_explained(cluster):
    job_id = cluster.sbatch("steady", "--comment=size.n=500")
    until(lambda: cluster.site.run("ingest") and cluster.site.json("log", "-j", job_id))
    assert "would have applied" in cluster.site.run("explain", job_id, user=USER).stdout
    assert "no decision is on record" in cluster.site.refusal("explain", job_id, user=OTHER_USER)


def test_requests_are_limited_in_kind_size_and_rate(cluster):
    credential = sealed(cluster, "bin", {})
    assert [post(cluster, "/v1/predict", body)[0] for body in (credential, credential, "forged", "x" * 17_000)] == [
        422,
        401,
        401,
        413,
    ]
    assert post(cluster, "/v1/other", "")[0] == 404
    assert post(cluster, "/v1/predict", sealed(cluster, "bin", [1]))[0] == 400
    idle = [socket.create_connection(("127.0.0.1", cluster.site.values["advice"]["port"])) for _ in range(50)]
    statuses = [post(cluster, "/v1/explain", sealed(cluster, "bin", {"job_id": "1"}))[0] for _ in range(15)]
    assert (statuses[0], statuses[-1], len(idle)) == (422, 429, 50)


def test_size_hints_predict_a_larger_input_than_any_seen(cluster):
    site, now = cluster.site, int(time.time())
    rows = ["JobID|User|JobName|State|Submit|Start|ElapsedRaw|Timelimit|Comment"]
    rows += [
        f"{7000 + n}|{USER}|solve|COMPLETED|{now - 9000}|{now - 9000}|{5 * n * n}|10:00:00|size.n={n}"
        for n in range(5, 25)
    ]
    site.run("ingest", site.write("hinted.psv", rows))
    site.configure(rule=[{"match": {"name": "solve"}, "complexity": "n^2"}])
    (advice,) = site.json("predict", "--user", USER, "-J", "solve", "--comment=size.n=100")
    assert (advice["from_size_hints"], advice["likely_time_s"]) == (True, pytest.approx(50_000, rel=0.01))


def test_predict_time_prints_advice_and_submits_nothing(cluster):
    def run(program, *words, check=True):
        return cluster.run(*as_user(USER), cluster.prefix / "bin" / program, *words, check=check)

    before = len(cluster.site.json("log"))
    (cluster.work / "job.sh").write_text(f"#!/bin/sh\n#SBATCH {' '.join(FLAGS)}\ntrue\n")
    assert "#SBATCH --mem=" in run("sbatch", "--predict-time", "job.sh").stdout
    assert "Run time: likely" in run("srun", *FLAGS, "--predict-time", "touch", "--", "ran").stdout
    assert len(cluster.site.json("log")) == before
    assert not (cluster.work / "ran").exists()

    cluster.service.stop()
    down = run("sbatch", "--predict-time", "job.sh", check=False)
    assert (down.returncode, "does not answer" in down.stderr) == (1, True)
    assert cluster.wait(run("sbatch", "--parsable", "job.sh").stdout.strip())["JobState"] == "COMPLETED"
