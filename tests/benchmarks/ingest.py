"""python -m tests.benchmarks.ingest [--runs N ...] [--slurm2sql PROGRAM] [--one-user]"""

import argparse
import csv
import os
import random
from datetime import datetime

from feature_store.units import format_seconds
from tests.benchmarks.measure import cost_of, word
from tests.support.postgres import Postgres
from tests.support.site import Site

COLUMNS = "JobID JobIDRaw User Account Partition State Submit Start End Elapsed Timelimit NNodes NCPUS NTasks "
COLUMNS += "ReqMem AllocTRES MaxRSS TRESUsageInTot TotalCPU JobName"


def export(count, families=20_000, users=1000):
    """Three rows a job, 3,000 jobs a day. One job in five has a name that no other has."""
    generator = random.Random(0)
    yield "|".join(COLUMNS.split()) + "\n"
    for number in range(1, count + 1):
        family = number % families if number <= families else generator.randrange(families)
        cpus, gib, elapsed_s = 2 ** (family % 5), 2 ** (family % 7), generator.randrange(60, 7200)
        submit = 1_700_000_000 + 29 * number
        start = submit + generator.randrange(600)
        submitted, started, ended = (
            datetime.fromtimestamp(time).isoformat() for time in (submit, start, start + elapsed_s)
        )
        span, tres = f"{started}|{ended}|{format_seconds(elapsed_s)}", f"cpu={cpus},mem={gib}G,node=1"
        name, kib = word(family) + (f"_{number}" if number % 5 == 0 else ""), generator.randrange(1000, gib * 2**20)
        cpu = format_seconds(elapsed_s * cpus // 2)
        rest = f"04:00:00|1|{cpus}||{gib}G|{tres}|||{cpu}|{name}"
        yield f"{number}|{number}|user{family % users}|proj|main|COMPLETED|{submitted}|{span}|{rest}\n"
        for step, used in (("batch", kib), ("extern", 800)):
            usage = f"{used}K|cpu={cpu},energy=0,fs/disk={number},mem={used}K,pages=0,vmem={used}K|{cpu}"
            step_id = f"{number}.{step}"
            yield f"{step_id}|{step_id}||proj||COMPLETED|{started}|{span}||1|{cpus}|1||{tres}|{usage}|{step}\n"


def one_user(postgres, counts):
    """A run should cost the same however many its owner has. The CPU time leaves out Postgres's own."""
    for count in counts:
        for name, values in (("Postgres", {"database": postgres.new_database()}), ("SQLite", {})):
            with Site(**values) as site:
                path = site.directory / "export.psv"
                with path.open("w") as file:
                    file.writelines(export(count, families=20, users=1))
                before = os.times()
                cost = cost_of(site.command("ingest", path), env=site.environment)
                after = os.times()
            cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
            print(f"{name}, one user's {count:,} runs: {cost}, {cpu_s:.2f} s of CPU", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, nargs="+")
    parser.add_argument("--one-user", action="store_true", help="give every run one owner, on both databases")
    parser.add_argument("--slurm2sql", help="also time this program on the smallest export")
    arguments = parser.parse_args()
    with Postgres(durable=True) as postgres:
        if arguments.one_user:
            return one_user(postgres, arguments.runs or [30_000, 300_000])
        counts = arguments.runs or [100_000, 1_000_000]
        for count in counts:
            with Site(database=postgres.new_database()) as site:
                path = site.directory / "export.psv"
                with path.open("w") as file:
                    file.writelines(export(count))
                print(f"{count:,} runs: {cost_of(site.command('ingest', path), env=site.environment)}", flush=True)
                if arguments.slurm2sql and count == min(counts):
                    with path.open() as piped, path.with_suffix(".csv").open("w") as converted:
                        csv.writer(converted).writerows(line.rstrip("\n").split("|") for line in piped)
                    command = [arguments.slurm2sql, "--csv-input", converted.name, site.directory / "rival.db"]
                    print(f"  slurm2sql: {cost_of(command)}", flush=True)


if __name__ == "__main__":
    main()
