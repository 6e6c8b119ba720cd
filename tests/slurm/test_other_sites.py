"""A site with pgbouncer and slurmrestd, which then joins a federation."""

import json
import subprocess

import pytest

from tests.support.cluster import OLDEST, USER, Cluster, kind
from tests.support.waiting import needs, until

# Each transaction gets a connection that has forgotten the last.
POOL = """[databases]
* = host={directory}
[pgbouncer]
unix_socket_dir = {directory}
auth_type = trust
auth_file = {directory}/users
pool_mode = transaction
server_reset_query = DISCARD ALL
server_reset_query_always = 1
"""


@pytest.fixture(scope="module")
def pooled(postgres):
    needs("pgbouncer", root=True)
    (postgres.directory / "users").write_text('"test" ""\n')
    (path := postgres.directory / "pool.ini").write_text(POOL.format(directory=postgres.directory))
    with subprocess.Popen(["pgbouncer", "--quiet", "--user", "nobody", path]) as pool:
        until((postgres.directory / ".s.PGSQL.6432").exists)
        yield f"{postgres.new_database()}&port=6432"
        pool.terminate()


@pytest.fixture(scope="module")
def cluster(pooled):
    needs("slurmrestd", "curl")
    with Cluster(release=OLDEST, mode="enforce", database=pooled) as cluster:
        cluster.guardian = cluster.site.learn(600, [kind("steady")]).start("guard").wait_for("guarding")
        cluster.server = cluster.site.serve()
        yield cluster


def submit_by_rest(cluster, job):
    path, as_user = cluster.work / "rest.sock", {"user": USER, "group": USER, "extra_groups": []}
    command = ["slurmrestd", "-a", "rest_auth/local", "-s", "v0.0.38", f"unix:{path}"]
    with subprocess.Popen(command, env=cluster.environment, **as_user) as daemon:
        try:
            until(path.exists)
            url = "http://localhost/slurm/v0.0.38/job/submit"
            reply = cluster.run("curl", "-sS", "--unix-socket", path, "--json", json.dumps(job), url, **as_user)
        finally:
            daemon.kill()
    return json.loads(reply.stdout)["job_id"]


def test_a_job_from_slurmrestd_is_capped_and_its_outcome_comes_through_the_pool(cluster):
    job = {"name": "steady", "memory_per_node": 8192, "time_limit": 120, "environment": {"PATH": "/bin"}}
    job["current_working_directory"] = str(cluster.work)
    job_id = submit_by_rest(cluster, {"script": "#!/bin/sh\n./eat 100 1", "job": job})
    assert cluster.wait(job_id)["JobState"] == "COMPLETED"

    site = cluster.site
    (entry,) = until(
        lambda: site.run("ingest") and [e for e in site.json("log", "-j", job_id) if e["outcome"]], interval=1
    )
    assert cluster.limits(job_id) == (f"{entry['memory_mib']}M", "00:05:00")
    assert (entry["user"], entry["requested_memory_mib"], entry["outcome"]) == (USER, 8192, "COMPLETED")
    assert "cannot use" not in cluster.server.log + cluster.guardian.log


def test_no_job_is_changed_in_a_federation(cluster):
    cluster.run("sacctmgr", "-i", "add", "federation", "both", "clusters=lab")
    cluster.site.reread_limits(cluster.server)
    assert cluster.limits(cluster.sbatch("steady", "-H")) == ("8G", "02:00:00")
    assert cluster.site.json("log")[-1]["reason"] == "federated"
