"""python -m tests.benchmarks.report [RUNS]: a report over a year of a million runs, on SQLite and Postgres."""

import resource
import sys
import time

import sqlalchemy as sa

from feature_store.db.schema import decisions
from feature_store.db.store import Store
from tests.benchmarks.measure import cost_of
from tests.support.postgres import Postgres
from tests.support.site import Site

# 750 users in 40 accounts. Each job has a decision, and `a`, `b` and `c` are scattered from 0 to about 1,000.
JOBS = """
WITH RECURSIVE numbers(n) AS (SELECT CAST(1 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < :count),
drawn AS (
    SELECT n, n * 7919 % 1009 AS a, n * 104729 % 1013 AS b, n * 1299709 % 1019 AS c,
        :now - 86400 - (:count - n) * 31449600 / :count AS at, CAST(100000000000000000 + n AS TEXT) AS token
    FROM numbers
),
jobs AS (
    SELECT *, 'user' || (a * a / 1018) AS owner, 'project' || (a * a / 1018 % 40) AS account, 'job_' || n AS name,
        at + 4 * b AS started, 10 + c * c / 40 AS elapsed, CASE WHEN n % 20 < 14 THEN 4096 END AS cap,
        CASE WHEN n % 20 < 14 THEN 'capped' WHEN n % 20 < 15 THEN 'control_group' WHEN n % 20 < 17 THEN 'interactive'
            ELSE 'memory:script_memory time:fits' END AS reason
    FROM drawn
)
"""
RUNS = """
INSERT INTO runs (cluster, job_id, submit_time, start_time, end_time, "user", account, partition, qos, name, family,
    state, nodes, cpus, requested_cpus, requested_memory_mib, time_limit_s, applied_memory_mib, applied_time_limit_s,
    peak_memory_mib, peak_trusted, elapsed_s, cpu_time_s, killed_at_mib, timed_out, token, detail, revision, corrected,
    gpus, gpu_utilisation, gpu_memory_mib)
SELECT 'demo', CAST(1000 + n AS TEXT), at, started, started + elapsed, owner, account, 'main', 'normal', name, a,
    'COMPLETED', 1, 4, 4, 16384, 43200, cap, 6 * cap, 500 + 3 * b, elapsed > 45, elapsed, elapsed * a / 300,
    CASE WHEN b < 4 THEN cap END, false, token, 0, 1, false,
    CASE WHEN a % 9 = 0 THEN 2 ELSE 0 END, CASE WHEN a % 18 = 0 THEN b / 1013.0 END,
    CASE WHEN a % 18 = 0 THEN 40 * c END
FROM jobs
"""
DECISIONS = """
INSERT INTO decisions (token, cluster, time, "user", account, partition, qos, name, family, tasks, mode, reason,
    memory_reason, time_reason, requested_memory_mib, memory_mib, requested_time_limit_s, time_limit_s, marker, rules,
    evidence, lent)
SELECT token, 'demo', at, owner, account, 'main', 'normal', name, a, 1, 'enforce', reason, reason, reason,
    16384, coalesce(cap, 16384), 43200, coalesce(6 * cap, 43200), '', '', :evidence, n % 20 < 5
FROM jobs
"""


def fill(site, count):
    """Every decision gets the evidence of a real one, since that is most of its size."""
    site.learn().pretend_slurm()
    server = site.serve()
    site.ask()
    server.stop()
    site.run("log")
    store = Store(site.config.database_url)
    with store.transaction() as connection:
        values = {"now": int(time.time()), "count": count}
        connection.execute(sa.text(JOBS + RUNS), values)
        evidence = connection.scalar(sa.select(decisions.c.evidence))
        connection.execute(sa.text(JOBS + DECISIONS), values | {"evidence": evidence})
        connection.execute(sa.text("ANALYZE"))
    store.close()


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with Postgres() as postgres:
        for name, values in (("SQLite", {}), ("Postgres", {"database": postgres.new_database()})):
            with Site(cluster="demo", **values) as site:
                fill(site, count)
                before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                cost = cost_of(site.command("report", "-S", "now-400days", "--html", site.directory / "report.html"))
                used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
                print(f"{name}: report --html {cost}, {used:.1f} s of the command's own processor time", flush=True)


if __name__ == "__main__":
    main()
