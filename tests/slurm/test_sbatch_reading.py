"""`predict` beside the real sbatch: it must come to the request that the hook gets, or refuse as sbatch does."""

import shlex
import subprocess

import pytest

from feature_store.errors import SlurmfitError
from job_submit.advice.sbatch import request_of
from tests.support.cluster import OLDEST, Cluster
from tests.support.lua import ScriptedServer

TIMES = "90 0:30 5:90 00:180:00 1:2:3 2-0 1-36 1-2:3 1-2:3:400 0 -1 infinite 1.5 1:00:00.5 2h 1:2:3:4 1-2-3 1: 1- :30"
SIZES = "500 4g 4GB 1500K 1T 0 1.5G 4GiB 1P 4B lots -1 1,000"
# A script's lines, separated by |. What follows @ is variables and flags.
CASES = [
    *(f"#SBATCH --time={time}" for time in TIMES.split()),
    *(f"#SBATCH --mem={size}" for size in SIZES.split()),
    *(f"#SBATCH -N {nodes}" for nodes in ("2", "2-4", "4-2", "two", "0", "1k")),
    *(f"#SBATCH -c {cpus}" for cpus in ("3", "0", "-2", "2.5", "1_0", "$N")),
    "#SBATCH --job=short --part main --acc=proj --cpus-per-t 3 --mem-per-c=1G --qos normal",
    "#SBATCH --cpus=4",
    "#SBATCH --memory=16G",
    "#SBATCH -z",
    "#SBATCH --hold=yes",
    "#SBATCH --mem",
    "#SBATCH --mem = 4G",
    "#SBATCH -N2 --tasks-per-node=12",
    "#SBATCH -N2 --ntasks-per-node=3 -c2",
    "#SBATCH -N4 -n2",
    "#SBATCH -n8 -c2",
    "#SBATCH -N2 -n8 --ntasks-per-node=2",
    "#SBATCH -n8 -O",
    "#SBATCH --mincpus=4",
    "#SBATCH --mincpus=4 -N2",
    "#SBATCH -Hc2 -koff --exclusive=user --nice=5 --exclude=n2 --exclus -J x",
    "#SBATCH --exclusive user",
    "#SBATCH -J 'two words' --comment=\"size.n=5 it's\" # a remark",
    "#SBATCH -J a#b",
    "#SBATCH -J a\\#b",
    "#SBATCH -J 'open",
    "#SBATCH -J plain (remark)",
    "#SBATCH -J|#SBATCH split",
    "#SBATCH -J first||  # remark|#SBATCH -J second|true|#SBATCH -J third",
    " #SBATCH -J indented|# SBATCH -c2|##SBATCH -c3|#sbatch -c4|#SBATCH",
    "#SBATCH-c2|#SBATCH\t-t\t5",
    "#SBATCH: -c2",
    "#SLURM -c2",
    "#SBATCH --mem=1G|#SBATCH --mem=2G",
    "#SBATCH --mem=1G @ SBATCH_MEM_PER_NODE=2G --mem-per-cpu=3G",
    "#SBATCH --mem=1G|#SBATCH --mem-per-cpu=2G",
    "#SBATCH --mem=1G --mem-per-gpu=2G",
    "#SBATCH --mem=1G @ --mem-per-cpu=2G",
    "#SBATCH --mem=1G --mem-per-cpu=2G @ --mem=3G",
    "#SBATCH --mem=1G @ SBATCH_MEM_PER_CPU=2G",
    "@ --mem=1G --mem-per-cpu=2G",
    "@ SBATCH_MEM_PER_NODE=1G --mem-per-cpu=2G",
    "@ SBATCH_MEM_PER_NODE=1G SBATCH_MEM_PER_CPU=2G",
    "#SBATCH -J script -t 1 --mem=1G @ SBATCH_JOB_NAME=variable SBATCH_TIMELIMIT=2 SBATCH_MEM_PER_NODE=2G -t3",
    "@ SBATCH_ACCOUNT=proj SBATCH_PARTITION=main SBATCH_QOS=normal SLURM_JOB_NAME=outer SLURM_NTASKS=4",
    "@ SBATCH_TIMELIMIT=soon",
    "@ --wrap=true",
    "#PBS -N legacy -q main -A proj -j oe -V|#PBS -l nodes=2:ppn=6,mem=12gb,walltime=03:00:00",
    "#PBS -l select=2:ncpus=8:mpiprocs=4:mem=4gb|#PBS -l walltime=10:00",
    "#PBS -l select=1:ncpus=8:mem=4gb",
    "#PBS -l nodes=1:ppn=2,pmem=1gb,vmem=2gb",
    "#PBS -l nodes=1:ppn=2:mem=4gb",
    "#PBS -l mem=1.5gb",
    "#PBS -N pbs -l mem=1gb|#SBATCH -J slurm --mem=2G",
    "#PBS -l mem=1gb|#SBATCH --mem-per-cpu=2G",
    "#PBS -N pbs -l walltime=5 @ SBATCH_TIMELIMIT=7 -J flag",
    "true|#PBS -N late",
    "true|" * 101 + "#PBS -N too-late",
    "#PBS -N pbs @ --ignore-pbs",
    "#PBS -N pbs @ SBATCH_IGNORE_PBS=1",
    "#PBS -N pbs|#SBATCH --ignore-pbs",
    "#PBS -Z",
    "#PBS -N two words",
    "#BSUB -J lsf -n 2,4 -W 30 -M 500 -q main|#PBS -N pbs",
    "#BSUB -W 1:30",
    "#BSUB -M 2048000",
    "#BSUB -M 4GB",
    "#BSUB -R span",
]
# The oldest release reads these otherwise.
NEWER_CASES = ["#SBATCH -n8 --ntasks-per-node=4", "#SBATCH -J two\\ words", "#PBS -d /tmp"]
SPANK_PLUGIN = """#include <stdint.h>
#include <slurm/spank.h>
SPANK_PLUGIN(site, 1)
static struct spank_option option = {"site-image", "NAME", "An image.", 1, 0, 0};
int slurm_spank_init(spank_t spank, int count, char **words) { return spank_option_register(spank, &option); }
"""


@pytest.fixture(scope="module")
def cluster(release):
    with Cluster(release=release) as cluster:
        cluster.server = ScriptedServer(cluster.site.socket, "{id} m t  \n")
        yield cluster


def essentials(fields):
    """What a forecast takes from a request."""
    nodes = max(1, fields.get("nodes", 1))
    names = "name account partition qos comment mib_per_node mib_per_cpu minutes".split()
    kept = {name: fields[name] for name in names if fields.get(name) not in (None, "", -1)}
    return kept | {"nodes": nodes, "cpus": max(nodes, fields["cpus"])}


def both_readings(cluster, monkeypatch, case):
    lines, _, line = case.partition("@")
    (script := cluster.work / "job.sh").write_text("#!/bin/sh\n" + lines.replace("|", "\n") + "\ntrue\n")
    variables = dict(word.split("=") for word in shlex.split(line) if word[0] == "S")
    words = [*(word for word in shlex.split(line) if word[0] != "S"), str(script)]
    for name, value in (cluster.environment | variables).items():
        monkeypatch.setenv(name, value)
    cluster.server.requests.clear()
    subprocess.run(["sbatch", "--test-only", *words], capture_output=True)
    try:
        ours = essentials(request_of(words))
    except SlurmfitError:
        ours = "refused"
    return ours, essentials(cluster.server.requests[0]) if cluster.server.requests else "refused"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[-70:].replace("@", "with"))
def test_a_request_is_read_as_sbatch_reads_it(cluster, monkeypatch, case):
    ours, theirs = both_readings(cluster, monkeypatch, case)
    assert ours == theirs


def test_where_releases_differ_the_newer_ones_are_followed(cluster, monkeypatch):
    readings = [both_readings(cluster, monkeypatch, case) for case in NEWER_CASES]
    assert {ours == theirs for ours, theirs in readings} == {cluster.release != OLDEST}


def test_an_option_from_a_sites_plugin_is_taken(cluster, monkeypatch):
    if not (cluster.prefix / "include/slurm/spank.h").exists():
        pytest.skip("needs libslurm-dev")
    plugin = cluster.etc / "site.so"
    cluster.run(
        "cc", "-shared", "-fPIC", "-I", cluster.prefix / "include", "-xc", "-o", plugin, "-", input=SPANK_PLUGIN
    )
    (cluster.etc / "plugstack.conf").write_text(f"required {plugin}\n")
    ours, theirs = both_readings(cluster, monkeypatch, "#SBATCH --site-image debian -c2")
    assert ours == theirs != "refused"
