"""python -m tests.benchmarks.short_jobs: how fast 1,000 short jobs drain, with slurmfit and without. Needs root."""

import statistics
import time
from contextlib import ExitStack

from tests.support.cluster import SLURM_USER, Cluster, kind
from tests.support.waiting import until

JOBS, ROUNDS = 1000, 3
KNOBS = {"LAB_SLURM_USER": SLURM_USER, "LAB_FREQ": "30"}
# Memory is plentiful, so that smaller requests gain nothing and only the cost shows.
PARTITION = "PartitionName=some Nodes=ALL MaxTime=2-0 MaxCPUsPerNode=32"
CAPPING = {"mode": "enforce", "assume_rerunnable": False, "burst": JOBS}


def jobs_per_s(cluster, *options):
    array = cluster.sbatch(
        "brief", "-H", "-psome", f"--array=1-{JOBS}", "-o/dev/null", *options, mem="2G", script="sleep 1"
    )
    limits, started = cluster.limits(array), time.monotonic()
    cluster.run("scontrol", "release", array)
    until(lambda: not cluster.run("squeue", "-h").stdout, 3600, 1)
    return JOBS / (time.monotonic() - started), limits


def measure(with_slurmfit, *options):
    """On a new cluster each time, so that nothing else runs."""
    with ExitStack() as stack:
        knobs = KNOBS if with_slurmfit else KNOBS | {"LAB_HOOK": ""}
        cluster = stack.enter_context(Cluster(PARTITION, epilog=with_slurmfit, knobs=knobs, **CAPPING))
        if with_slurmfit:
            cluster.site.learn(300, (kind("brief", asked_mib=2048),)).start("guard").wait_for("guarding")
            cluster.site.serve()
        return jobs_per_s(cluster, *options)


def main():
    sides = {"without slurmfit": (False,), "time caps": (True,), "time and hard memory caps": (True, "--requeue")}
    rates = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, arguments in sides.items():
            rate, limits = measure(*arguments)
            rates[name].append(rate)
            print(f"{name}: {rate:.2f} jobs/s, with {' and '.join(limits)}", flush=True)
    for name, values in rates.items():
        print(f"{name}: {statistics.mean(values) / statistics.mean(rates['without slurmfit']):.1%}")


if __name__ == "__main__":
    main()
