"""These machines cannot change their frequency, so this follows the request as far as the job's steps."""

import time

from feature_store.db.ingest import refresh_all_features, store_runs
from feature_store.db.run_table import read_runs
from feature_store.db.schema import runs
from feature_store.db.store import Store
from tests.support.cluster import USER, Cluster
from tests.support.frequencies import accounted_history
from tests.support.waiting import until
from trainer.energy.from_store import learn_frequencies

SETTINGS = {"mode": "enforce", "energy": {"mode": "enforce"}, "require_guardian": False, "cluster": "lab"}
STEP = "srun --export=ALL /bin/sh -c 'echo step=$SLURM_CPU_FREQ_REQ'"


def test_the_frequency_reaches_the_steps_unless_it_was_restored_or_only_inherited():
    with Cluster(**SETTINGS) as cluster:
        site, store = cluster.site, Store(cluster.site.config.database_url)
        with (cluster.etc / "slurm.conf").open("a") as conf:
            conf.write(f"TaskProlog={site.directory}/slurmfit-task-prolog\n")
        cluster.run("scontrol", "reconfigure")
        until(lambda: "task-prolog" in cluster.run("scontrol", "show", "config", check=False).stdout)
        site.state.create()
        store_runs(store, accounted_history(time.time(), user=USER), "lab", time.time())
        refresh_all_features(store)
        site.serve()
        until(lambda: learn_frequencies(store, "lab", 0.05, time.time()))
        until(lambda: "top_mhz" in site.state.store_summary.read_text())
        site.wait_for_sync()

        child = cluster.work / "child.sh"
        child.write_text(f"#!/bin/sh\n{STEP}\n")
        script = f"{STEP}\nsbatch -J child --mem=1G -o child.out child.sh\nuntil [ -e done ]; do sleep 0.2; done"
        slowed = cluster.sbatch("waits", "--exclusive", script=script)
        assert "CPU frequency 1600 MHz" in cluster.notice
        restored = cluster.sbatch("waits", "--exclusive", "--comment=mine", script=STEP)
        own = cluster.sbatch("waits", "--exclusive", "--cpu-freq=2000000", script=STEP)
        cluster.wait(slowed, {"RUNNING"})
        assert "restored 2 jobs" in site.run("restore").stdout
        assert [cluster.limits(each)[1] for each in (slowed, restored)] == ["03:00:00", "02:00:00"]
        (cluster.work / "done").touch()

        def accounted():
            site.run("ingest", "-S", "now-10minutes")
            with store.transaction() as connection:
                found = {run.job_id: run for run in read_runs(connection, runs.c.submit_time > time.time() - 3600)}
            return len(found) == 4 and found

        until(lambda: not cluster.run("squeue", "-h").stdout, interval=0.5)
        outputs = [*(f"slurm-{each}.out" for each in (slowed, restored, own)), "child.out"]
        seen = [(cluster.work / name).read_text().split()[0] for name in outputs]
        assert seen == ["step=1600000", "step=", "step=2000000", "step="]
        found = until(accounted, interval=1)
        store.close()
        assert [found[each].frequency_mhz for each in (slowed, restored, own)] == [1600, None, 2000]
        assert found[slowed].time_limit_s == 7200
        assert "restored: no lower CPU frequency, because restore was run" in site.run("explain", restored).stdout
