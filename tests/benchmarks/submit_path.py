"""python -m tests.benchmarks.submit_path [--beside PROGRAM]"""

import argparse
import multiprocessing
import os
import random
import subprocess
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import sqlalchemy as sa

from feature_store.db.schema import clusters, features
from feature_store.marker import find_marker
from job_submit.hook.install import module_text
from job_submit.server.listener import Listener
from tests.benchmarks.ingest import export
from tests.benchmarks.measure import resident_mib, word
from tests.support.cluster import Cluster
from tests.support.postgres import Postgres
from tests.support.site import SLURMFIT, Site
from tests.support.waiting import until

JOBS_A_TURN = 25
# With no guardian to report on the queue, the families would soon reach the limit on bursts.
SETTINGS = {
    "burst": 100_000,
    "mode": "enforce",
    "require_guardian": False,
    "cluster": "lab",
    "hook": {"deadline_ms": 20},
}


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


def round_trips(site, label, count, families):
    driver = Path(__file__).with_name("round_trip.lua")
    command = ["lua5.1", driver, site.directory / "echo.lua", site.directory / "real.lua", count, families, 0]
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
        # Not a Store, which would migrate the other release's database.
        self._engine, self._stopping = sa.create_engine(site.config.database_url), threading.Event()

    def __enter__(self):
        self.start()

    def __exit__(self, *_):
        self._stopping.set()
        self.join()

    def run(self):
        while not self._stopping.wait(2):
            with self._engine.begin() as connection:
                revision = connection.scalar(sa.select(clusters.c.revision)) + 1
                some = features.c.key.between((revision % 100) << 56, ((revision % 100) << 56) + (1 << 56))
                connection.execute(features.update().where(features.c.cluster == "lab", some).values(revision=revision))
                state = {"revision": revision, "features_revision": revision, "model": 1 + revision % 2}
                connection.execute(clusters.update().values(ingested_at=time.time(), **state))


def seconds_for_turn(cluster, hook_text, families, bursts):
    hook = cluster.etc / "job_submit.lua"
    # slurmctld reloads a script by its time of change, in whole seconds.
    later = max(time.time(), hook.stat().st_mtime) + 1
    hook.write_text(hook_text)
    os.utime(hook, (later, later))

    def submit(family, minutes):
        request = [f"--mem={2 ** (family % 7)}G", "-t", minutes]
        cluster.run("sbatch", "-H", "-J", word(family), *request, "--wrap", "true")

    loads_the_script, *jobs = [
        (random.randrange(0, families, 1000), random.randint(200, 300)) for _ in range(1 + JOBS_A_TURN)
    ]
    submit(*loads_the_script)
    started = time.perf_counter()
    for job in jobs[:1] * JOBS_A_TURN if bursts else jobs:
        submit(*job)
    took_s = time.perf_counter() - started
    cluster.run("scancel", "-u", "root")
    return took_s


def take_turns(cluster, hooks, rounds, families, bursts):
    """Each hook's seconds in each round. Turns are short and shuffled, because the machine's speed drifts."""
    seconds = np.zeros((len(hooks), rounds))
    for number in range(rounds):
        for side in random.sample(range(len(hooks)), len(hooks)):
            seconds[side, number] = seconds_for_turn(cluster, hooks[side], families, bursts)
    return seconds


def on_slurm(sites, echo_socket, families, rounds):
    # As root, so that the hooks can reach every site's socket, and write their times.
    with Cluster("MaxJobCount=100000\nMinJobAge=5", knobs={"LAB_SLURM_USER": "root"}) as cluster:
        empty = "function slurm_job_submit() return slurm.SUCCESS end\nslurm_job_modify = slurm_job_submit\n"
        directory, first = cluster.site.directory, next(iter(sites.values()))
        # The history's users do not exist on this host. The name is still looked up, as that takes time.
        module = module_text(first.config).replace("text(job.user_name)", '(text(job.user_name) and "user0")')
        for name, socket in {"echo": echo_socket, **{name: site.socket for name, site in sites.items()}}.items():
            cluster.site.write(f"{name}.lua", module.replace(str(first.socket), str(socket)))
        names = ["echo", *sites]
        hooks = [empty, *(f'{empty}dofile("{directory}/{name}.lua").attach()' for name in names)]
        for label, bursts in (("every job differs", False), ("bursts of one job", True)):
            empty_s, *others = take_turns(cluster, hooks, rounds, families, bursts)
            for name, seconds in zip(names, others, strict=True):
                share = empty_s.sum() / seconds.sum()
                error = 2 * np.std(empty_s - share * seconds) / seconds.mean() / rounds**0.5
                rates = f"{JOBS_A_TURN / seconds.mean():.0f} a second against {JOBS_A_TURN / empty_s.mean():.0f}"
                print(f"sbatch, {label}, {name}: {rates} ({share:.1%}, give or take {error:.1%})", flush=True)
            timed = [empty + TIMED_HOOK.format(site=directory, name=name) for name in names]
            take_turns(cluster, timed, rounds // 5, families, bursts)
            for name in sites:
                times = [(directory / f"{side}.us").read_text() for side in ("echo", name)]
                print(f"inside slurmctld, {label}, {name}: {compared(*times)}", flush=True)
            for path in directory.glob("*.us"):
                path.unlink()


def started(stack, postgres, program, families):
    site = stack.enter_context(Site(program=program, database=postgres.new_database(), **SETTINGS))
    site.run("ingest", site.write("export.psv", "".join(export(3 * families, families))))
    site.run("train")
    site.run("train")
    began = time.perf_counter()
    site.server = site.pretend_slurm("lab").start("serve").wait_for("listening on")
    print(f"{program}: listening after {time.perf_counter() - began:.1f} s", flush=True)
    until(lambda: site.status().feature_keys and find_marker(site.ask(user="user0", name=word(0))).time_cap, 300)
    print(f"  {site.status().feature_keys:,} keys in {resident_mib(site.server.process.pid):.0f} MiB")
    return site


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--families", type=int, default=100_000)
    parser.add_argument("--requests", type=int, default=20_000, help="from plain Lua, back to back")
    parser.add_argument("--rounds", type=int, default=200, help="of sbatch on a real cluster; 0 for none")
    parser.add_argument("--beside", help="the slurmfit command of another release, to measure in the same run")
    arguments = parser.parse_args()
    random.seed(0)
    programs = {"this": SLURMFIT} | ({"other": arguments.beside} if arguments.beside else {})
    with Postgres() as postgres, ExitStack() as stack:
        sites = {name: started(stack, postgres, program, arguments.families) for name, program in programs.items()}
        echo_socket = sites["this"].directory / "echo.sock"
        multiprocessing.Process(target=echo, args=[echo_socket], daemon=True).start()
        for name, site in sites.items():
            stack.enter_context(Churn(site))
            site.write("real.lua", module_text(site.config))
            site.write("echo.lua", module_text(site.config).replace(str(site.socket), str(echo_socket)))
            round_trips(site, f"plain Lua, {name}", arguments.requests, arguments.families)
            print(f"  the server holds {resident_mib(site.server.process.pid):.0f} MiB", flush=True)
        if arguments.rounds:
            on_slurm(sites, echo_socket, arguments.families, arguments.rounds)


if __name__ == "__main__":
    main()
