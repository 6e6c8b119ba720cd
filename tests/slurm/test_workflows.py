"""Workflow managers get the same results with their jobs fitted. Each one's history is its own first run.

Snakemake and dask-jobqueue are the real programs. Nextflow's launcher downloads the program from its makers' site, so
its jobs are stood in for by a script of the same shape.
"""

import json
import os
import re
import shutil
import sqlite3
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest

from feature_store.marker import find_marker
from tests.support.cluster import USER, Cluster, kind
from tests.support.waiting import needs, until

TOOLS = Path(os.environ.get("WORKFLOW_TOOLS", "/var/tmp/slurmfit-workflows"), "bin")
FILES = Path(__file__).parents[1] / "data/workflows"
EXTRA = "SchedulerParameters=bf_interval=1,batch_sched_delay=0,time_min_as_soft_limit"
SETTINGS = {"mode": "shadow", "min_history": 1}
# Another user's jobs, from which the model learns that a family's past tells its future.
KINDS = tuple(
    kind(f"{name}_{size}", uses_mib=mib, uses_s=seconds, user="daemon")
    for name, seconds in (("brief", 5), ("long", 300))
    for size, mib in (("tiny", 30), ("small", 200), ("medium", 1000), ("large", 5000))
)


@pytest.fixture(scope="module")
def running():
    with Cluster(EXTRA, lending=True, **SETTINGS) as cluster:
        cluster.environment["HOME"] = str(cluster.work)
        cluster.server = cluster.site.learn(600, KINDS).serve()
        cluster.site.start("guard").wait_for("guarding")
        yield cluster


@pytest.fixture
def cluster(running):
    running.site.reload(running.server, mode="shadow")
    yield running
    running.clear()


def new_directory(cluster, name):
    cluster.run("mkdir", name, user=USER)
    return cluster.work / name


def finished_jobs(cluster, *directories):
    """Slurm's records of the jobs that ran there, oldest first."""
    until(lambda: not cluster.run("squeue", "-h").stdout, interval=0.5)
    listed = cluster.run("squeue", "-h", "--states=all", "--sort=i", "-o", "%i %Z").stdout.splitlines()
    return [cluster.show(job_id) for job_id, place in map(str.split, listed) if Path(place) in directories]


def enforce_after_learning(cluster, first_jobs):
    assert all((job["MinMemoryNode"], job["TimeMin"]) == ("8G", "N/A") for job in first_jobs)
    site, ids = cluster.site, {job["JobId"] for job in first_jobs}
    until(lambda: site.run("ingest") and ids <= {entry["job_id"] for entry in site.json("log") if entry["outcome"]})
    # A new server has read all of the store before it says that it is ready.
    cluster.server.stop()
    site.configure(mode="enforce")
    cluster.server = site.serve()


def family(cluster, job):
    if "AdminComment" in job:
        return find_marker(job["AdminComment"]).family
    with closing(sqlite3.connect(cluster.site.state.sqlite)) as store:
        return store.execute("SELECT family FROM decisions WHERE job_id = ?", [job["JobId"]]).fetchone()[0]


def booked_mib(job):
    """For a job that ran once, was lent to and was planned short, and kept its own time limit."""
    assert (job["Restarts"], job["TimeLimit"]) == ("0", "02:00:00")
    assert "00:01:00" <= job["TimeMin"] <= "00:05:00"
    loan = re.search(r":m8192n-(\d+):.*:lent$", job["AdminComment"])
    assert loan, job["AdminComment"]
    assert job["MinMemoryNode"] == f"{loan[1]}M"
    return int(loan[1])


def checksum(word):
    return sha256(f"{word}\n".encode()).hexdigest() + "  -\n"


def path_with_own_srun(cluster):
    """Snakemake drops SLURM_CONF before it calls srun, which would then look for some other cluster."""
    directory = cluster.work / "bin"
    directory.mkdir(exist_ok=True)
    srun = directory / "srun"
    srun.write_text(f'#!/bin/sh\nSLURM_CONF={cluster.etc}/slurm.conf exec {cluster.prefix}/bin/srun "$@"\n')
    srun.chmod(0o755)
    return f"PATH={directory}:{cluster.environment['PATH']}"


def run_snakemake(cluster, name):
    directory = new_directory(cluster, name)
    shutil.copy(FILES / "Snakefile", directory)
    slurm = ["--executor=slurm", "--default-resources", "slurm_account=proj", "slurm_partition=main"]
    haste = ["--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1", "--scheduler=greedy"]
    command = [path_with_own_srun(cluster), TOOLS / "snakemake", "--jobs=3", *slurm, *haste]
    run = cluster.run("env", "-C", directory, *command, user=USER, check=False, timeout=200)
    assert run.returncode == 0, "".join(log.read_text() for log in directory.rglob("*.log")) or run.stderr
    jobs = sorted(finished_jobs(cluster, directory), key=lambda job: job["Comment"])
    return (directory / "result.txt").read_text(), jobs


def test_snakemake_rules_are_each_fitted_in_the_next_run(cluster):
    needs(TOOLS / "snakemake")
    first_result, first = run_snakemake(cluster, "snakemake-first")
    enforce_after_learning(cluster, first)
    result, second = run_snakemake(cluster, "snakemake-second")
    assert result == first_result == checksum("ant") + checksum("bee") + checksum("index")

    # A run's jobs all have its name, and Slurm by default does not store the comment that gives the rule.
    assert len({job["JobName"] for job in first + second}) == 2
    assert [family(cluster, job) for job in first] == [family(cluster, job) for job in second]
    ant, bee, index = second
    assert family(cluster, ant) == family(cluster, bee) != family(cluster, index)
    assert max(booked_mib(ant), booked_mib(bee)) < booked_mib(index) < 4096


def run_dask(cluster, name, mib):
    directory = new_directory(cluster, name)
    shutil.copy(FILES / "dask_sum.py", directory)
    result = cluster.run("env", "-C", directory, TOOLS / "python", "dask_sum.py", mib, user=USER, check=False)
    assert not result.returncode, result.stderr + "".join(log.read_text() for log in directory.glob("slurm-*.out"))
    (job,) = finished_jobs(cluster, directory)
    return json.loads(result.stdout), job


def test_a_dask_worker_is_lent_to_and_keeps_all_of_its_memory(cluster):
    needs(TOOLS / "dask")
    first_result, first = run_dask(cluster, "dask-first", 10)
    assert first_result == {"sum": 328350, "mib": 10, "limit_mib": 8192}
    enforce_after_learning(cluster, [first])
    result, second = run_dask(cluster, "dask-second", 1000)
    assert result == first_result | {"mib": 1000}
    assert family(cluster, first) == family(cluster, second)
    assert booked_mib(second) < 1000


def run_like_nextflow(cluster, tags, mib=100):
    directories = {tag: new_directory(cluster, f"task-{tag}") for tag in tags}
    for tag, directory in directories.items():
        (directory / ".command.run").write_text((FILES / "nextflow-shaped.sh").read_text().replace("@TAG@", tag))
        (directory / ".command.sh").write_text(f"../eat {mib} 3\necho {tag} | sha256sum\n")
        submitted = cluster.run("env", "-C", directory, "sbatch", ".command.run", user=USER)
        assert re.fullmatch(r"Submitted batch job \d+\n", submitted.stdout + submitted.stderr)
    jobs = finished_jobs(cluster, *directories.values())
    for tag, directory in directories.items():
        results = [(directory / name).read_text() for name in (".exitcode", ".command.out")]
        assert results == ["0", checksum(tag)]
    return jobs


def test_jobs_shaped_like_nextflows_are_planned_and_lent_to_with_no_rule(cluster):
    first = run_like_nextflow(cluster, ["liver", "lung_R1", "WT-rep2"])
    enforce_after_learning(cluster, first)
    (lent,) = run_like_nextflow(cluster, ["heart"], mib=1000)
    assert booked_mib(lent) < 1000
    assert len({family(cluster, job) for job in (*first, lent)}) == 1
