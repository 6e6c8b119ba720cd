"""python -m tests.benchmarks.step_launch [RELEASE]: what the lending plugin adds to the launch of a step."""

import statistics
import sys
import tempfile
from pathlib import Path

from tests.support.cluster import USER, USUAL
from tests.support.loans import marked, marking_cluster

JOBS, STEPS = 20, 10
SCRIPT = f"for step in $(seq {STEPS}); do start=$(date +%s%N); srun true; echo $(($(date +%s%N) - start)); done"


def step_ms(cluster, name):
    """Under salloc there is no batch step, so the first srun is the one that asks the controller."""
    output = cluster.run("salloc", "-Q", "-J", name, "--mem=100M", "sh", "-c", SCRIPT, user=USER).stdout
    return [int(line) / 1e6 for line in output.split()]


def main(release=USUAL):
    with (
        tempfile.TemporaryDirectory() as directory,
        marking_cluster(Path(directory), release, lending=False) as bare,
        marking_cluster(Path(directory), release) as lending,
    ):
        cases = {
            "no plugin": (bare, "plain"),
            "plugin, no loan": (lending, "plain"),
            "plugin, a loan": (lending, marked(":m500n-100:lent")),
        }
        # In turn, so that other load on the host falls on all alike.
        rounds = [{label: step_ms(*case) for label, case in cases.items()} for _ in range(JOBS)]
    for which, steps in (("a job's first step", slice(1)), ("later steps", slice(1, None))):
        medians = {label: statistics.median(ms for each in rounds for ms in each[label][steps]) for label in cases}
        for label, median in medians.items():
            print(f"{which}, {label}: {median:.1f} ms, {median / medians['no plugin']:.2f} times")


if __name__ == "__main__":
    main(*sys.argv[1:])
