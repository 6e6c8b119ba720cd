"""python -m tests.benchmarks.queries [RECORDS]: log among ten million decisions in Postgres."""

import sys
import time

import sqlalchemy as sa

from feature_store.db.store import Store
from tests.benchmarks.measure import median_cost
from tests.support.postgres import Postgres
from tests.support.site import Site

# 1,000 users, and a decision every three seconds up to now.
FILL = """
INSERT INTO decisions (token, cluster, time, "user", account, partition, qos, name, family, tasks, mode, reason,
    memory_reason, time_reason, requested_memory_mib, memory_mib, marker, rules, job_id)
SELECT lpad(to_hex(n), 18, '0'), 'demo', :now - 3 * (:count - n), 'user' || n % 1000, 'proj', 'main', 'normal',
    'job', n % 5000, 1, 'enforce', 'capped', 'capped', 'capped', 8192, 300, '', '', n::text
FROM generate_series(1, :count) AS n
"""


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000_000
    with Postgres() as postgres, Site(database=postgres.new_database(), cluster="demo") as site:
        site.learn(3000)
        with Store(site.config.database_url).transaction() as connection:
            connection.execute(sa.text(FILL), {"now": time.time(), "count": count})
            connection.execute(sa.text("ANALYZE decisions"))
        for arguments in (
            ["log", "-j", count // 2],
            ["log", "-u", "user7", "-S", "now-2days", "-E", "now-1day"],
            ["explain", count // 2],
        ):
            print(*arguments, median_cost(site.command(*arguments)), flush=True)


if __name__ == "__main__":
    main()
