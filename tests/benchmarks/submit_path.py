"""python -m tests.benchmarks.submit_path [--requests N] [--slurm]"""

import argparse
import multiprocessing
import os
import random
import subprocess
import threading
import time
from pathlib import Path

import numpy as np

from feature_store.clusters import write_state
from feature_store.schema import features
from feature_store.store import Store
from job_submit.admin.hook_files import module_text
from job_submit.server.listener import Listener
from tests.benchmarks.ingest import export
from tests.benchmarks.measure import resident_mib, word
from tests.support.cluster import Cluster
from tests.support.postgres import Postgres
from tests.support.site import Site

FAMILIES, RUNS, ROUNDS, JOBS_A_TURN = 100_000, 300_000, 400, 25
SETTINGS = {"mode": "enforce", "require_guardian": False, "cluster": "lab", "hook": {"deadline_ms": 20}}


TIMED_HOOK = """
local module, clock, times = dofile("{site}/{name}.lua"), require("socket").gettime, io.open("{site}/{name}.us", "a")
function slurm_job_submit(job)
  local started = clock()
  module.adjust(job)
  times:write((clock() - started) * 1e6, " ")
  times:flush()
  return slurm.SUCCESS
end
"""


def echo(path):
    """The same listener as the server's, with nothing behind it but the reply that the module needs."""

    def answer(line):
        return line.split(b'"')[5] + b" m t slurmfit:" + b"0" * 18 + b":" + b"0" * 16 + b" \n"

    listener = Listener(path, None, answer)
    while True:
        listener.serve(0.1)


def round_trips(site, label, count, gap_s):
    driver = Path(__file__).with_name("round_trip.lua")
    command = ["lua5.1", driver, site.directory / "echo.lua", site.directory / "real.lua", count, FAMILIES, gap_s]
    *sides, totals = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout.splitlines()
    unanswered, changed = totals.split()
    print(f"{label}: {compared(*sides)}; {changed} of {count} changed, {unanswered} unanswered", flush=True)


def compared(*microseconds):
    echoed, real = (np.percentile(np.array(side.split(), float), [50, 99]) for side in microseconds)
    return (
        f"median {real[0]:.0f} us against {echoed[0]:.0f} ({real[0] / echoed[0]:.1f}x), "
        f"99th percentile {real[1]:.0f} against {echoed[1]:.0f} ({real[1] / echoed[1]:.1f}x)"
    )


class Churn(threading.Thread):
    """Every two seconds, swaps the model and refreshes the features of about one key in 128."""

    def __init__(self, site):
        super().__init__()
        self._store, self._stopping = Store(site.config.database_url), threading.Event()

    def __enter__(self):
        self.start()

    def __exit__(self, *_):
        self._stopping.set()
        self.join()

    def run(self):
        while not self._stopping.wait(2):
            with self._store.transaction() as connection:
                revision = write_state(connection, "lab", ingested_at=time.time()).revision + 1
                some = features.c.key.between((revision % 100) << 56, ((revision % 100) << 56) + (1 << 56))
                connection.execute(features.update().where(features.c.cluster == "lab", some).values(revision=revision))
                write_state(connection, "lab", revision=revision, features_revision=revision, model=1 + revision % 2)


def seconds_for_turn(cluster, hook_text):
    hook = cluster.etc / "job_submit.lua"
    # slurmctld reloads a script by its time of change, in whole seconds.
    later = max(time.time(), hook.stat().st_mtime) + 1
    hook.write_text(hook_text)
    os.utime(hook, (later, later))

    def submit(family):
        request = [f"--mem={2 ** (family % 7)}G", "-t", random.randint(200, 300)]
        cluster.run("sbatch", "-H", "-J", word(family), *request, "--wrap", "true")

    loads_the_script, *families = random.sample(range(0, FAMILIES, 1000), 1 + JOBS_A_TURN)
    submit(loads_the_script)
    started = time.perf_counter()
    for family in families:
        submit(family)
    took_s = time.perf_counter() - started
    cluster.run("scancel", "-u", "root")
    return took_s


def take_turns(cluster, hooks, rounds):
    """Each hook's seconds in each round. Turns are short and shuffled, because the machine's speed drifts."""
    seconds = np.zeros((len(hooks), rounds))
    for number in range(rounds):
        for side in random.sample(range(len(hooks)), len(hooks)):
            seconds[side, number] = seconds_for_turn(cluster, hooks[side])
    return seconds


def on_slurm(database, echo_socket):
    # With no guardian to see them leave the queue, a hundred families would soon reach the limit on bursts.
    values = SETTINGS | {"database": database, "burst": 100_000}
    with Cluster("MaxJobCount=100000\nMinJobAge=5", **values) as cluster, Churn(cluster.site):
        site = cluster.site
        site.serve()
        ours = (cluster.etc / "job_submit.lua").read_text().replace("/slurmfit.lua", "/real.lua")
        empty = ours.partition("-- Keep")[0]
        # The history's users do not exist on this host. The name is still looked up, as that takes time.
        module = module_text(site.config).replace("text(job.user_name)", '(text(job.user_name) and "user0")')
        site.write("real.lua", module)
        site.write("echo.lua", module.replace(str(site.socket), str(echo_socket)))

        ours_s, empty_s = take_turns(cluster, [ours, empty], ROUNDS)
        share = empty_s.sum() / ours_s.sum()
        error = 2 * np.std(empty_s - share * ours_s) / ours_s.mean() / ROUNDS**0.5
        changed = len(site.json("log", "--changed", "-A", "root"))
        print(
            f"sbatch: {JOBS_A_TURN / ours_s.mean():.0f} a second against {JOBS_A_TURN / empty_s.mean():.0f} "
            f"({share:.1%}, give or take {error:.1%}); {changed} of {ROUNDS * (1 + JOBS_A_TURN)} changed"
        )
        sides = ("echo", "real")
        take_turns(cluster, [empty + TIMED_HOOK.format(site=site.directory, name=name) for name in sides], ROUNDS // 5)
        times = [(site.directory / f"{name}.us").read_text() for name in sides]
        print(f"inside slurmctld, with swaps and refreshes: {compared(*times)}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--requests", type=int, default=20_000, help="of the longest run, for the server's growth")
    parser.add_argument("--slurm", action="store_true", help="also measure sbatch on a real cluster")
    arguments = parser.parse_args()
    random.seed(0)
    with Postgres() as postgres, Site(database=postgres.new_database(), **SETTINGS) as site:
        site.run("ingest", site.write("export.psv", "".join(export(RUNS, FAMILIES))))
        site.run("train")
        site.run("train")
        started = time.perf_counter()
        server = site.pretend_slurm("lab").serve()
        print(f"ready in {time.perf_counter() - started:.1f} s", flush=True)
        site.write("real.lua", module_text(site.config))
        site.write("echo.lua", module_text(site.config).replace("hook.sock", "echo.sock"))
        multiprocessing.Process(target=echo, args=[site.directory / "echo.sock"], daemon=True).start()
        time.sleep(2)
        print(f"{site.status().feature_keys:,} keys in {resident_mib(server.process.pid):.0f} MiB")
        round_trips(site, "5 ms apart", 2000, 0.005)
        round_trips(site, "back to back", 10_000, 0)
        with Churn(site):
            round_trips(site, "5 ms apart, with swaps and refreshes", 2000, 0.005)
            for _ in range(4):
                round_trips(site, "back to back, with swaps and refreshes", arguments.requests // 4, 0)
                print(f"  the server holds {resident_mib(server.process.pid):.0f} MiB", flush=True)
        server.stop()
        if arguments.slurm:
            on_slurm(site.values["database"], site.directory / "echo.sock")


if __name__ == "__main__":
    main()
