"""Lending from end to end: the hook, the server, the plugin, the epilog and accounting, with real jobs."""

import socket
import time
import urllib.request

import pytest

from job_submit.policy.outcomes import Outcomes
from job_submit.state.directory import read_published
from tests.slurm.test_rescues import RAN, RERAN, after, ends, release_jobs
from tests.support.agents import start_agent
from tests.support.cluster import Cluster, kind
from tests.support.loans import holding
from tests.support.waiting import until

NODE_MIB = 3200
ASKED_MIB = {"borrower": 3072, "evicted": 2048, "over": 600, "older": 1024, "younger": 1024}
SETTINGS = {
    "mode": "enforce",
    "require_guardian": False,
    "memory": {"lend": True, "max_killed": 0.5, "max_core_hours_lost": 0.5},
    "time": {"cap": False},
}


@pytest.fixture(scope="module")
def cluster(release):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    knobs = {"LAB_MEMORY": str(NODE_MIB)}
    with Cluster(knobs=knobs, release=release, lending=True, metrics_port=port, **SETTINGS) as running:
        running.site.learn(500, [kind(name, mib, uses_mib=100) for name, mib in ASKED_MIB.items()]).serve()
        yield running


def lent(cluster, name, script):
    """A held job, which is booked at far less than it asks for."""
    job_id = cluster.sbatch(name, "-H", script=script, mem=ASKED_MIB[name])
    assert "memory booked as" in cluster.notice
    assert int(cluster.limits(job_id)[0].removesuffix("M")) <= 400
    return job_id


def logged(cluster, job_id, outcome):
    def entry():
        cluster.site.run("ingest")
        return next((each for each in cluster.site.json("log", "-j", job_id) if each["outcome"] == outcome), None)

    return until(entry, interval=2)


def metrics(cluster):
    page = urllib.request.urlopen(f"http://127.0.0.1:{cluster.site.values['metrics_port']}").read().decode()
    return {
        name: float(value) for name, _, value in (line.rpartition(" ") for line in page.splitlines()) if name[0] != "#"
    }


def test_a_job_booked_under_1g_uses_2g_of_its_3g_starts_a_step_and_runs_once(cluster):
    job_id = lent(cluster, "borrower", f"{holding(2048, 'held')}; sleep 2; srun ./eat 20 0 && kill $!")
    assert "may use 3G" in cluster.notice
    release_jobs(cluster, job_id)
    assert ends(cluster, job_id) == [RAN]
    entry = logged(cluster, job_id, "COMPLETED")
    assert (entry["lent"], entry["requested_memory_mib"], entry["reruns"]) == (True, 3072, 0)
    assert cluster.limits(job_id)[0] == f"{entry['memory_mib']}M"
    assert cluster.site.json("jobs", "-j", job_id, "-S", "now-1hour")[-1]["peak_memory_mib"] >= 2048


def test_a_job_that_passes_its_own_request_fails_as_it_always_did(cluster):
    job_id = lent(cluster, "over", "./eat 700 0")
    unchanged = cluster.sbatch("plain", script="# slurmfit: off\n./eat 120 0", mem="50M")
    on_failure = after(cluster, f"afternotok:{job_id}", "--comment=slurmfit=off")
    release_jobs(cluster, job_id)
    assert ends(cluster, on_failure, job_id, unchanged) == [RAN, ("OUT_OF_MEMORY", 0), ("OUT_OF_MEMORY", 0)]
    assert cluster.show(job_id)["AdminComment"].endswith(":lent:over")
    assert logged(cluster, job_id, "OUT_OF_MEMORY")["reruns"] == 0
    assert not cluster.site.json("log", "--harmed", "-j", job_id)


def test_on_a_full_node_a_borrower_is_evicted_and_rerun_and_its_neighbour_completes(cluster):
    script = f"# slurmfit: off\n{holding(2700, 'full')}; until [ -e evicted ]; do sleep 0.2; done; kill $!"
    neighbour = cluster.sbatch("neighbour", script=script, mem="2800M")
    job_id = lent(cluster, "evicted", "./eat 700 0")
    dependent = after(cluster, f"afterok:{job_id}", "--comment=slurmfit=off")
    until((cluster.work / "full").exists, 120)
    release_jobs(cluster, job_id)
    until(lambda: cluster.show(job_id)["Restarts"] == "1", 120, 0.5)
    (cluster.work / "evicted").touch()
    assert ends(cluster, neighbour, job_id, dependent) == [RAN, RERAN, RAN]
    assert cluster.limits(job_id)[0] == "2G"

    entry = logged(cluster, job_id, "COMPLETED")
    assert (entry["lent"], entry["reruns"]) == (True, 1)
    (harmed,) = cluster.site.run("log", "--harmed").stdout.splitlines()[1:]
    assert "(loan)" in harmed
    comment = cluster.run("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%k").stdout
    opening, _, evidence = cluster.site.run("explain", job_id).stdout.partition("\n\n")
    for text in (comment, opening, evidence):
        assert "evicted from a full node" in text
        assert "memory cap" not in text
    found = until(lambda: (now := metrics(cluster))['slurmfit_harm_ratio{kind="killed"}'] > 0 and now, interval=1)
    assert found['slurmfit_decisions_total{mode="enforce",reason="lent",resource="memory"}'] >= 1
    assert found['slurmfit_loans{kind="evicted"}'] == 1
    assert until(lambda: read_published(cluster.site.state.outcomes, Outcomes).spent.killed) == 1


def test_the_agent_requeues_the_borrower_that_loses_least_before_the_kernel_kills(cluster):
    agent = start_agent(cluster.site, evict_at=0.5)
    waiting = "until [ -e made-room ]; do sleep 0.2; done; kill $!"
    older = lent(cluster, "older", f"{holding(600, 'older')}; {waiting}")
    younger = lent(cluster, "younger", f"{holding(500, 'younger')}; {waiting}")
    dependent = after(cluster, f"afterok:{younger}", "--comment=slurmfit=off")
    release_jobs(cluster, older)
    until((cluster.work / "older").exists, 120)
    time.sleep(1)
    release_jobs(cluster, younger)
    until((cluster.work / "younger").exists, 120)
    # The plugin takes up to a second to mark a job as above its booking.
    time.sleep(2)
    newest = cluster.sbatch("plain", script=f"# slurmfit: off\n{holding(600, 'newest')}; {waiting}", mem="700M")
    agent.wait_for(f"requeued job {younger},")
    assert agent.stop() == 0
    (cluster.work / "made-room").touch()
    assert ends(cluster, older, newest, younger, dependent) == [RAN, RAN, RERAN, RAN]
    assert cluster.limits(younger)[0] == "1G"
    assert logged(cluster, younger, "COMPLETED")["reruns"] == 1
    assert cluster.site.json("log", "--harmed", "-j", younger)
    assert "evicted from a full node" in cluster.site.run("explain", younger).stdout.partition("\n\n")[0]
    assert "OUT_OF_MEMORY" not in cluster.run("sacct", "-nD", "-j", younger, "-o", "state%20").stdout
