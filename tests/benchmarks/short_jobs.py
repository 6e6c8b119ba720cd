"""python -m tests.benchmarks.short_jobs: how fast 1,000 short jobs drain, with slurmfit and without. Needs root."""

import argparse
import statistics
import time

from tests.support.cluster import Cluster, kind
from tests.support.waiting import until

JOBS = 1000
KNOBS = {"LAB_FREQ": "30"}
# Memory is plentiful, so that smaller requests gain nothing and only the cost shows.
PARTITION = "PartitionName=some Nodes=ALL MaxTime=2-0 MaxCPUsPerNode=32\n"
SOFT = "SchedulerParameters=bf_interval=5,batch_sched_delay=0,time_min_as_soft_limit\n"
CAPPING = {"mode": "enforce", "assume_rerunnable": False, "burst": JOBS}
SIDES = {
    "without": {"with_slurmfit": False},
    "own-epilog": {"with_slurmfit": False, "extra": "Epilog=/bin/true\n"},
    "time-caps": {},
    "hard-caps": {"options": ["--requeue"]},
    "loans": {"extra": SOFT, "lending": True},
}


def jobs_per_s(cluster, options):
    array = cluster.sbatch(
        "brief", "-H", "-psome", f"--array=1-{JOBS}", "-o/dev/null", *options, mem="2G", script="sleep 1"
    )
    limits, started = cluster.limits(array), time.monotonic()
    cluster.run("scontrol", "release", array)
    until(lambda: not cluster.run("squeue", "-h").stdout, 3600, 1)
    return JOBS / (time.monotonic() - started), limits


def measure(with_slurmfit=True, extra="", options=(), lending=False):
    """On a new cluster each time, so that nothing else runs."""
    knobs = KNOBS if with_slurmfit else KNOBS | {"LAB_HOOK": ""}
    settings = PARTITION + extra
    with Cluster(settings, epilog=with_slurmfit, knobs=knobs, lending=lending, **CAPPING) as cluster:
        if with_slurmfit:
            cluster.site.learn(300, (kind("brief", asked_mib=2048),)).start("guard").wait_for("guarding")
            cluster.site.serve()
        return jobs_per_s(cluster, options)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("sides", nargs="*", default=list(SIDES), help="the first is what the others are compared with")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rates = {name: [] for name in arguments.sides}
    for _ in range(arguments.rounds):
        for name, values in rates.items():
            rate, limits = measure(**SIDES[name])
            values.append(rate)
            print(f"{name}: {rate:.2f} jobs/s, with {' and '.join(limits)}", flush=True)
    for name, values in rates.items():
        print(f"{name}: {statistics.mean(values) / statistics.mean(rates[arguments.sides[0]]):.1%}")


if __name__ == "__main__":
    main()
