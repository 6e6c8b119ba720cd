"""python -m tests.benchmarks.size_hints: real runs of a program of known complexity, with and without hints."""

import random
import statistics
import subprocess

from tests.support.cluster import USER, Cluster
from tests.support.waiting import until

RUNS, PROBES = 200, 10
# Fills an n by n matrix, then sweeps it a fixed number of times: time and memory both grow as n squared.
PROGRAM = """
#include <stdlib.h>
int main(int count, char **words) {
    size_t n = atol(words[1]);
    double *cells = calloc(n * n, sizeof *cells), sum = 0;
    for (int sweep = 0; sweep < 16; sweep++)
        for (size_t cell = 0; cell < n * n; cell++) sum = 0.5 * sum + (cells[cell] += sum + 1) * 1e-9;
    return count < 2 || sum < 0;
}
"""


def run_all(cluster, sizes):
    """Two at a time, so that no job waits for a processor."""
    options = ["--comment=size.n={}", "-c", "32"]
    ids = [
        cluster.sbatch("matrix", *(each.format(n) for each in options), script=f"./matrix {n}", time="10")
        for n in sizes
    ]
    until(lambda: not cluster.run("squeue", "-h").stdout, 3600, 5)
    until(
        lambda: cluster.site.run("ingest") and len(cluster.site.json("jobs", "-j", ",".join(ids))) == len(ids), 120, 2
    )
    return [cluster.site.json("jobs", "-j", job_id)[0] for job_id in ids[:PROBES]]


def main():
    generator = random.Random(0)
    with Cluster("AccountingStoreFlags=job_comment") as cluster:
        site = cluster.site
        subprocess.run(["cc", "-O1", "-o", cluster.work / "matrix", site.write("matrix.c", PROGRAM)], check=True)
        run_all(cluster, [generator.randrange(3500, 6500) for _ in range(RUNS)])
        site.run("train")
        sizes = [generator.randrange(7000, 12_000) for _ in range(PROBES)]
        flags = ["--user", USER, "-J", "matrix", "-c", "32", "--mem=8G", "-t", "10"]
        site.configure(rule=[{"match": {"name": "matrix"}, "complexity": "n^2", "memory_complexity": "n^2"}])
        predictions = {
            "without hints": site.json("predict", *flags) * PROBES,
            "with hints": [site.json("predict", *flags, f"--comment=size.n={n}")[0] for n in sizes],
        }
        actual = run_all(cluster, sizes)
        for label, predicted in predictions.items():
            for ours, theirs in (("likely_time_s", "elapsed_s"), ("likely_memory_mib", "peak_memory_mib")):
                errors = [abs(guess[ours] / job[theirs] - 1) for guess, job in zip(predicted, actual, strict=True)]
                print(f"{label}, {theirs}: mean relative error {statistics.fmean(errors):.1%}")


if __name__ == "__main__":
    main()
