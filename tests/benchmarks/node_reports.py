"""python -m tests.benchmarks.node_reports: one advice service on Postgres, under the reports of 5,000 nodes.

Each node is a thread with the agent's own spool, sender and client. They share the host with the service.
"""

import itertools
import logging
import random
import resource
import statistics
import threading
import time

import sqlalchemy as sa

from feature_store.db.schema import node_reports
from feature_store.db.store import Store
from feature_store.node_report import MAX_POINTS, Series
from job_submit.advice.client import ask
from job_submit.node.agent.sender import Sender
from job_submit.node.agent.spool import Spool
from job_submit.node.agent.timeline import Timeline
from tests.benchmarks.measure import cost_of
from tests.benchmarks.predict import FLAGS
from tests.support.agents import configure_advice, report_of
from tests.support.cluster import USER, Cluster, kind
from tests.support.postgres import Postgres
from tests.support.runs import START, run

NODES, JOB_EVERY_S, SECONDS = 5000, 120, 120


def longest_tracks():
    timeline = Timeline()
    for series, point in itertools.product(Series, range(MAX_POINTS)):
        timeline.add(series, random.uniform(100, 1000), point, point + 1)
    return timeline.tracks()


class Nodes:
    def __init__(self, site):
        settings, self._tracks, self.ended = site.config.settings, longest_tracks(), 0

        def send(reports):
            return ask(settings.advice, "node-reports", {"reports": reports})["refused"]

        self._spools = [Spool(site.directory / f"spools/{node}", 2**20) for node in range(NODES)]
        self._senders = [Sender(spool, send, settings.agent.interval) for spool in self._spools]
        for sender in self._senders:
            sender.start()

    def end_job(self, node):
        self.ended += 1
        self._spools[node].append(report_of(run(self.ended, submit_time=START), node=f"n{node}", tracks=self._tracks))
        self._senders[node].has_work.set()

    def steadily(self):
        started = time.monotonic()
        for number in range(NODES * SECONDS // JOB_EVERY_S):
            time.sleep(max(0, started + number * JOB_EVERY_S / NODES - time.monotonic()))
            self.end_job(number % NODES)

    def all_at_once(self):
        for node in range(NODES):
            self.end_job(node)


def measure(site, store, nodes, load):
    def stored():
        with store.transaction() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(node_reports))

    (thread := threading.Thread(target=load)).start()
    predictions_s, loaded_until, before = [], time.monotonic(), nodes.ended
    while thread.is_alive() or stored() < nodes.ended:
        loaded_until = time.monotonic() if thread.is_alive() else loaded_until
        predictions_s.append(cost_of(site.command(*FLAGS, user=USER), env=site.environment).seconds)
        time.sleep(1)
    median, most = statistics.median(predictions_s), statistics.quantiles(predictions_s, n=20)[-1]
    print(f"{load.__name__}: the last of {nodes.ended - before} stored after {time.monotonic() - loaded_until:.0f} s;")
    print(f"  predict: median {median:.2f} s, 95th percentile {most:.2f} s, slowest {max(predictions_s):.2f} s")


def main():
    logging.disable()
    resource.setrlimit(resource.RLIMIT_NOFILE, (3 * NODES, 3 * NODES))
    with Postgres() as postgres, Cluster(database=postgres.new_database()) as cluster:
        configure_advice(cluster)
        site = cluster.site.learn(3000, (kind("steady")._replace(spread=0.5), kind("other", uses_mib=3000)))
        site.start("advise").wait_for("advising")
        alone_s = statistics.median(
            cost_of(site.command(*FLAGS, user=USER), env=site.environment).seconds for _ in range(9)
        )
        print(f"no reports: predict: median {alone_s:.2f} s")
        nodes, store = Nodes(site), Store(site.config.database_url)
        for load in (nodes.steadily, nodes.all_at_once):
            measure(site, store, nodes, load)


if __name__ == "__main__":
    main()
