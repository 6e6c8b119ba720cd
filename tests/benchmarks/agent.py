"""python -m tests.benchmarks.agent: what the agent costs a node with 128 real jobs, at the default interval."""

import time

from job_submit.node.agent.processes import read_processes
from tests.benchmarks.measure import resident_mib
from tests.support.agents import configure_advice
from tests.support.cluster import Cluster
from tests.support.waiting import until

JOBS, SECONDS = 128, 120
# The node has 64 CPUs, so each takes two jobs.
SHARED = "PartitionName=shared Nodes=n1 OverSubscribe=FORCE:2 State=UP"


def main():
    with Cluster(SHARED, mode="off", knobs={"LAB_FREQ": "30"}) as cluster:
        configure_advice(cluster)
        pid = cluster.site.start("agent").wait_for("sampling the jobs").process.pid
        cluster.sbatch("held", "-p", "shared", f"--array=1-{JOBS}", script="./eat 10 3600; true", mem="100M")
        until(lambda: len(cluster.run("squeue", "-h", "-t", "RUNNING").stdout.splitlines()) == JOBS, 300, 2)
        time.sleep(20)
        (before,) = read_processes([pid])
        time.sleep(SECONDS)
        (after,) = read_processes([pid])
        share = (after.cpu_s - before.cpu_s) / SECONDS
        print(f"{JOBS} jobs: {share:.2%} of one core, {resident_mib(pid):.0f} MiB")
        cluster.clear()


if __name__ == "__main__":
    main()
