"""python -m tests.benchmarks.predict: the whole command's time, for a user and for an admin, on both stores."""

import socket

from tests.benchmarks.measure import median_cost
from tests.support.cluster import USER, Cluster, kind
from tests.support.postgres import Postgres

FLAGS = ("predict", "-J", "steady", "--mem=8G", "-t", "120")


def main():
    with Postgres() as postgres:
        for store, values in (("SQLite", {}), ("Postgres", {"database": postgres.new_database()})):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            with Cluster(advice={"port": port}, **values) as cluster:
                site = cluster.site
                site.configure(advice={"munge_socket": str(cluster.directory / "run/munge.sock")})
                site.learn(3000, (kind("steady")._replace(spread=0.5), kind("other", uses_mib=3000)))
                site.start("advise").wait_for("advising")
                for who, command in (
                    ("a user, through the service", site.command(*FLAGS, user=USER)),
                    ("an admin, from the store", site.command(*FLAGS, "--user", USER)),
                ):
                    print(f"{store}, {who}: {median_cost(command, env=site.environment)}", flush=True)


if __name__ == "__main__":
    main()
