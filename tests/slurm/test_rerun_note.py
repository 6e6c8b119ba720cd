"""The note in the output of a job that was rerun, from the epilog and from the task prolog."""

import pytest

from tests.slurm.test_rescues import HUNGRY, RERAN, capped, ends, on_task, release_jobs
from tests.support.cluster import OLDEST, USER, Cluster
from tests.support.waiting import needs

SCRIPT = f"echo run $SLURM_RESTART_COUNT; {HUNGRY}"
OPT_OUT = "To opt out, add the script line `# slurmfit: off`"


@pytest.fixture(scope="module")
def cluster(release):
    """The oldest release truncates a rerun's output, and the others append it."""
    needs("setpriv", "timeout")
    with Cluster("" if release == OLDEST else "JobFileAppend=1", release=release) as running:
        running.site.state.create()
        yield running


def test_the_epilog_tells_the_owner_in_the_first_runs_output(cluster):
    work = cluster.work
    plain = capped(cluster, "plain", SCRIPT)
    array = capped(cluster, "sweep", on_task(2, SCRIPT), "--array=1-3")
    named = capped(cluster, "a b", on_task(2, SCRIPT), "--array=1-3", "-o", "%x-%u-%A-%3a-%j.log", "-e", "errors")
    release_jobs(cluster, plain, array, named)
    assert ends(cluster, plain, f"{array}_2", f"{named}_2") == [RERAN] * 3
    for path in (work / f"slurm-{plain}.out", work / f"slurm-{array}_2.out", *work.glob(f"a b-{USER}-*-002-*.log")):
        first, _, note = path.read_text().partition("slurmfit reran this job from the start")
        assert first.startswith("run\n")
        assert "lowered the job's memory from 8G to 50M" in note, path
        assert OPT_OUT in note
        if cluster.release == OLDEST:
            assert f"The rerun's output is in {path}.slurmfit-rerun\n" in note
            assert path.with_name(f"{path.name}.slurmfit-rerun").read_text() == "run 1\n"
        else:
            assert note.endswith("`.\nrun 1\n")
    assert path.suffix == ".log"
    assert (work / f"slurm-{array}_1.out").read_text() == ""


def test_the_task_prolog_starts_only_a_reruns_batch_output_with_the_note(cluster):
    with (cluster.etc / "slurm.conf").open("a") as conf:
        conf.write(f"TaskProlog={cluster.site.directory}/slurmfit-task-prolog\n")
    cluster.run("scontrol", "reconfigure")
    script = f"echo step $(srun echo data); {on_task(2, HUNGRY)}"
    array = capped(cluster, "sweep", script, "--array=1-2")
    release_jobs(cluster, array)
    assert ends(cluster, f"{array}_2") == [RERAN]
    suffix = ".slurmfit-rerun" if cluster.release == OLDEST else ""
    why, how, output = (cluster.work / f"slurm-{array}_2.out{suffix}").read_text().splitlines()[-3:]
    assert why == "slurmfit: slurmfit reran this job as you asked for it, after its memory cap proved too low."
    assert OPT_OUT in how
    assert output == "step data"
    assert (cluster.work / f"slurm-{array}_1.out").read_text() == "step data\n"
