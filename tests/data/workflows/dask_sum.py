"""dask_sum.py MIB: has a worker in a Slurm job hold that much memory, and prints what it found as JSON."""

import json
import sys
import time

from dask_jobqueue import SLURMCluster
from distributed import Client, get_worker


def hold(mib):
    block = b"\1" * (mib << 20)
    # Long enough for Slurm to measure it, and for Dask to stop a worker that it thinks too large.
    time.sleep(3)
    return {"mib": len(block) >> 20, "limit_mib": get_worker().memory_manager.memory_limit >> 20}


if __name__ == "__main__":
    with (
        SLURMCluster(
            n_workers=1,
            cores=1,
            memory="8GiB",
            walltime="02:00:00",
            local_directory=".",
            interface="lo",
            scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            worker_extra_args=["--no-dashboard", "--dashboard-address=127.0.0.1:0"],
        ) as cluster,
        Client(cluster) as client,
    ):
        squares = client.map(pow, range(100), [2] * 100)
        total = client.submit(sum, squares).result(timeout=120)
        print(json.dumps({"sum": total} | client.submit(hold, int(sys.argv[1])).result(timeout=30)))
