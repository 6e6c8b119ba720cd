"""python -m tests.benchmarks.throughput TRACE: a trace's jobs, shrunk and queued at once on a real Slurm. Needs root.

They run as requested, with slurmfit's loans, and with their exact peaks, each on a cluster of its own. The replay
predicts all three. The jobs with loans really hold their memory, which can come to --real-gib for each node.
"""

import argparse
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from datetime import datetime
from itertools import cycle
from math import ceil
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from feature_store.slurm.nodes import Node
from feature_store.units import DAY, MINUTE, parse_seconds
from job_submit.cli.demo.history import ACCOUNT, HEADER, PARTITION
from job_submit.replay.busy_periods import AS_REQUESTED, EXACT_PEAKS, throughputs, with_yardsticks
from job_submit.replay.full_queue import DEPTH, Played, throughput_of
from job_submit.replay.playback import replay
from job_submit.replay.scores import job_table
from job_submit.replay.ways import LOAN, bookings_of
from tests.support.cluster import Cluster
from tests.support.exports import read
from tests.support.waiting import until

HISTORY_JOBS, LONGEST_TO_SHORTEST = 3000, 15
# A cluster starts many jobs at first, which would slow the others' first jobs.
APART_S = 15
# What a job's shell and programs take besides their data.
OVERHEAD_MIB = 5
# Accounts that every Debian has.
USERS = ["games", "daemon", "bin", "sys", "man", "lp", "mail", "news", "uucp", "proxy", "www-data", "backup", "list"]
SLURM_CONF = (
    f"SchedulerParameters=batch_sched_delay=0,bf_interval=1,bf_resolution=1,bf_window=43200,bf_max_job_test={DEPTH}"
)
# `setup` adds this to a site that has none. All sides get it, so that they differ only in slurmfit.
NODE_EPILOG = "Epilog=/bin/true"


def shrunk(runs, arguments, now):
    """The history, and the jobs to queue: an even sample of the tenths of the trace that follow its first half.

    Time limits stay as they are, since Slurm counts whole minutes, and the history keeps its run times.
    """
    scale, first = arguments.node_gib / arguments.real_gib, len(runs) // 2
    split_time = runs[first].submit_time

    def usable(some):
        known = (run for run in some if run.peak_memory_mib and run.requested_memory_mib and run.time_limit_s)
        fitting = (
            run for run in known if run.requested_memory_mib <= 1024 * arguments.node_gib and not run.out_of_memory
        )
        return [run for run in fitting if run.nodes == 1 and run.cpus <= arguments.node_cpus and run.elapsed_s]

    past = usable(run for run in runs if run.end_time < split_time)[-HISTORY_JOBS:]
    later = usable(runs[first : first + arguments.tenths * len(runs) // 10])
    if not past or len(later) < arguments.jobs:
        raise SystemExit(f"the trace has too few measured jobs that fit these nodes for --jobs {arguments.jobs}")
    sample = [later[at * len(later) // arguments.jobs] for at in range(arguments.jobs)]
    users = dict(zip(dict.fromkeys(run.user for run in sample), cycle(USERS)))
    speed = np.percentile([run.elapsed_s for run in sample], 90) / arguments.longest_s

    def smaller(run, **times):
        asked = max(2 * OVERHEAD_MIB, ceil(run.requested_memory_mib / scale))
        peak = min(asked, max(OVERHEAD_MIB + 1, ceil(run.peak_memory_mib / scale)))
        user = users.get(run.user, run.user)
        return replace(run, user=user, requested_memory_mib=asked, peak_memory_mib=peak, **times)

    def moved(run):
        shift = now - split_time
        return smaller(run, **{key: getattr(run, key) + shift for key in ("submit_time", "start_time", "end_time")})

    def queued(run):
        run_s = round(
            np.clip(run.elapsed_s / speed, ceil(arguments.longest_s / LONGEST_TO_SHORTEST), arguments.longest_s)
        )
        times = {"submit_time": now, "start_time": now, "end_time": now + run_s, "elapsed_s": run_s}
        return smaller(run, **times, time_limit_s=min(29 * DAY, max(10 * MINUTE, run.time_limit_s)))

    return [*map(moved, past)], [*map(queued, sample)]


def export_of(runs):
    yield HEADER
    for number, run in enumerate(runs, 10**6):
        times = "|".join(
            datetime.fromtimestamp(at).isoformat() for at in (run.submit_time, run.start_time, run.end_time)
        )
        shared = f"{run.state}|{times}|{run.elapsed_s}"
        request = f"{run.time_limit_s // MINUTE}|1|{run.cpus}||{run.requested_memory_mib}M"
        yield f"{number}|{run.user}|{ACCOUNT}|{PARTITION}|{shared}|{request}|||{run.name}"
        yield f"{number}.batch||{ACCOUNT}||{shared}||1|{run.cpus}|1||{run.peak_memory_mib}M||batch"


def predicted(past, jobs, config, nodes):
    runs = read("\n".join(export_of(past + jobs)) + "\n", sample_interval_s=1).runs
    table = job_table(replay(runs, [config])[0][len(past) :])
    return throughputs(table, with_yardsticks(table, {LOAN: bookings_of(table)}), np.arange(len(jobs)), nodes)


def submit(cluster, job, way, draw):
    """It takes a third of its memory at once, and the rest at some moment in the first half of its run.

    Without a loan, what a job holds changes nothing. It then takes none, which leaves the host's to those with one.
    """
    data_mib = max(1, int(0.99 * job.peak_memory_mib) - OVERHEAD_MIB) if way == LOAN else 1
    grows_at = draw.uniform(0, job.elapsed_s / 2)
    script = (
        f"./eat {data_mib // 3} {job.elapsed_s} & sleep {grows_at:.1f}\n"
        f"./eat {data_mib - data_mib // 3} {job.elapsed_s - grows_at:.1f} && wait $!"
    )
    mib = job.peak_memory_mib if way == EXACT_PEAKS else job.requested_memory_mib
    options, limit = ("-H", "-N1", "-o/dev/null", f"-c{job.cpus}"), job.time_limit_s // MINUTE
    return cluster.sbatch(job.name, *options, script=script, mem=f"{mib}M", time=limit, user=job.user)


def held(cluster, jobs, way):
    draw = random.Random(0)
    return {submit(cluster, job, way, draw): job for job in jobs}


def release(cluster, job_ids):
    cluster.run("scontrol", "update", f"PartitionName={PARTITION}", "State=DOWN")
    cluster.run("scontrol", "release", ",".join(job_ids))
    cluster.run("scontrol", "update", f"PartitionName={PARTITION}", "State=UP")


def measured(cluster, by_id, way):
    ids = ",".join(by_id)
    patience_s, before, changed_at = 2 * max(job.elapsed_s for job in by_id.values()) + 20, "", 0
    while queue := cluster.run("squeue", "-h", "-o%i %T %r %N %m").stdout:
        if queue != before:
            before, changed_at = queue, time.monotonic()
        elif time.monotonic() - changed_at > patience_s:
            logs = shutil.copytree(cluster.directory / "log", tempfile.mkdtemp(), dirs_exist_ok=True)
            raise SystemExit(f"{way}: the queue has stood still for {patience_s} s. The logs are in {logs}.\n{queue}")
        time.sleep(5)

    def accounted():
        fields = "-ojobid,state,start,end,suspended,admincomment"
        rows = cluster.run("env", "SLURM_TIME_FORMAT=%s", "sacct", "-nPXD", "-j", ids, fields).stdout.splitlines()
        cells = [row.split("|") for row in rows]
        return all(row[3].isdigit() for row in cells) and cells

    rows = until(accounted, 120, 2)
    last, began = {row[0]: row for row in rows}, min(int(row[2]) for row in rows)
    played = [
        Played(int(start) - began, int(end) - began, by_id[job_id].elapsed_s, by_id[job_id].cpus, is_rerun=False)
        for job_id, _, start, end, *_ in last.values()
    ]
    added_s, loans = np.mean([run.end - run.start - run.run_s for run in played]), sum(":lent" in r[5] for r in rows)
    states = dict(Counter(row[1] for row in last.values()))
    print(f"{way}: {states}, {loans} loans, a mean of {added_s:.1f} s added to a run by its launch and any pause")
    paused = sum(bool(parse_seconds(row[4])) for row in rows)
    return throughput_of(played)._replace(paused=paused, reruns=len(rows) - len(last))


def show(label, by_way, cpus):
    for way, each in by_way.items():
        print(
            f"{label}, {way}: all done in {each.all_done_s:.0f} s, {each.busy_cpus / cpus:.1%} of CPUs busy while jobs "
            f"waited, mean wait {each.mean_wait_s:.0f} s, {each.paused} paused, {each.reruns} rerun"
        )
    for name, rate in (
        ("jobs waited", lambda each: each.busy_cpus),
        ("all were done", lambda each: 1 / each.all_done_s),
    ):
        ours, exact = (rate(by_way[way]) / rate(by_way[AS_REQUESTED]) - 1 for way in (LOAN, EXACT_PEAKS))
        print(f"{label}, work a second for as long as {name}: {ours:+.1%} with loans, {exact:+.1%} with exact peaks")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    defaults = {"jobs": 200, "tenths": 1, "longest-s": 120, "nodes": 2, "node-cpus": 64, "node-gib": 128}
    # A node keeps a margin for each CPU of a borrower. That is not shrunk, so it would fill a very small node.
    defaults["real-gib"] = 8
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    node_mib = 1024 * arguments.real_gib
    runs = sorted(read(arguments.trace.read_bytes()).runs, key=lambda run: run.submit_time)
    past, jobs = shrunk(runs, arguments, int(time.time()))
    knobs = {"LAB_NODES": arguments.nodes, "LAB_CPUS": arguments.node_cpus, "LAB_MEMORY": node_mib, "LAB_FREQ": 30}
    settings = {
        "mode": "enforce",
        "assume_rerunnable": False,
        "ingest": {"sample_interval": "00:00:01", "stale_after": "1-0"},
        "memory": {"floor": f"{ceil(256 * arguments.real_gib / arguments.node_gib)}M", "raise": False},
        "time": {"cap": False, "raise": False},
        "replay": {"max_memory": f"{node_mib}M"},
    }
    knobs = {name: str(value) for name, value in knobs.items()} | {"LAB_USERS": " ".join(USERS)}
    nodes, cpus = [Node(arguments.node_cpus, node_mib, ())] * arguments.nodes, arguments.nodes * arguments.node_cpus
    with ExitStack() as stack:
        # Only the cluster for loans has a server, an agent and the plugin.
        clusters = {
            way: stack.enter_context(
                Cluster(f"{SLURM_CONF}\n{NODE_EPILOG}", way == LOAN, knobs, lending=way == LOAN, **settings)
            )
            for way in (AS_REQUESTED, LOAN, EXACT_PEAKS)
        }
        for cluster in clusters.values():
            cluster.run("scontrol", "update", f"PartitionName={PARTITION}", "MaxTime=UNLIMITED")
        site = clusters[LOAN].site
        show("predicted", predicted(past, jobs, site.config, nodes), cpus)
        site.learn_from(export_of(past)).start("guard").wait_for("guarding")
        site.serve()
        queues = {way: held(cluster, jobs, way) for way, cluster in clusters.items()}
        for way, cluster in clusters.items():
            release(cluster, queues[way])
            time.sleep(APART_S)
        show("measured", {way: measured(cluster, queues[way], way) for way, cluster in clusters.items()}, cpus)


if __name__ == "__main__":
    main()
