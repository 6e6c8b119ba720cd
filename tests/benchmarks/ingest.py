"""python -m tests.benchmarks.ingest [--runs N ...] [--one-user] [--sqlite] [--serve] [--beside PROGRAM]"""

import argparse
import csv
import random
import time
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from feature_store.units import format_seconds
from tests.benchmarks.measure import cost_of, word
from tests.support.postgres import Postgres
from tests.support.site import SLURMFIT, Site
from tests.support.waiting import until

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
            datetime.fromtimestamp(each).isoformat() for each in (submit, start, start + elapsed_s)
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


def ingest_cost(program, path, postgres, serve):
    """Into an empty store. The CPU time leaves out Postgres's own."""
    with Site(program=program, assume_rerunnable=None, database=postgres and postgres.new_database()) as site:
        cost = cost_of(site.command("ingest", path), env=site.environment)
        if serve:
            site.run("train")
            started, server = time.perf_counter(), site.start("serve")
            until(lambda: "serving model" in server.log and "listening on" in server.log, 300)
            print(f"first start of {program}: {time.perf_counter() - started:.1f} s to the first model", flush=True)
            server.stop()
        return cost


def slurm2sql_cost(program, path):
    with path.open() as piped, path.with_suffix(".csv").open("w") as converted:
        csv.writer(converted).writerows(line.rstrip("\n").split("|") for line in piped)
    return cost_of([program, "--csv-input", converted.name, path.with_suffix(".db")])


def show(title, cost, other=None):
    ratios = other and f"; ours takes {other.cpu_s / cost.cpu_s:.2f} times the CPU"
    ratios = other and f"{ratios} and {other.peak_mib / cost.peak_mib:.2f} times the memory"
    print(f"{title}: {cost}, {cost.cpu_s:.2f} s of CPU{ratios or ''}", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, nargs="+")
    parser.add_argument("--one-user", action="store_true", help="give every run one owner, to see that cost is linear")
    parser.add_argument("--sqlite", action="store_true", help="use SQLite in place of Postgres")
    parser.add_argument("--serve", action="store_true", help="then train, and time the first start of the server")
    parser.add_argument("--beside", metavar="PROGRAM", help="also measure this slurmfit, such as the last release")
    parser.add_argument("--slurm2sql", metavar="PROGRAM", help="also measure this program on the smallest export")
    arguments = parser.parse_args()
    counts = sorted(arguments.runs or ([30_000, 300_000] if arguments.one_user else [100_000, 1_000_000]))
    with nullcontext() if arguments.sqlite else Postgres(durable=True) as postgres, TemporaryDirectory() as directory:
        path = Path(directory, "export.psv")
        for count in counts:
            with path.open("w") as file:
                file.writelines(export(count, families=20, users=1) if arguments.one_user else export(count))
            show(f"{count:,} runs", ours := ingest_cost(SLURMFIT, path, postgres, arguments.serve))
            if arguments.beside:
                show(f"  {arguments.beside}", ingest_cost(arguments.beside, path, postgres, arguments.serve), ours)
            if arguments.slurm2sql and count == counts[0]:
                show("  slurm2sql", slurm2sql_cost(arguments.slurm2sql, path), ours)


if __name__ == "__main__":
    main()
