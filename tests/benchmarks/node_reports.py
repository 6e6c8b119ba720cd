"""python -m tests.benchmarks.node_reports: one advice service on Postgres, under the reports of 5,000 nodes.

Each node is a thread with the agent's own spool, sender and client. They share the host with the service.
"""

import itertools
import logging
import multiprocessing
import os
import random
import resource
import signal
import statistics
import threading
import time

import sqlalchemy as sa

from feature_store.db.schema import node_reports
from feature_store.db.store import Store
from feature_store.node_report import MAX_POINTS, Series
from job_submit.advice.client import ask
from job_submit.node.agent.sender import SPREAD_S, Sender
from job_submit.node.agent.spool import Spool
from job_submit.node.agent.timeline import Timeline
from tests.benchmarks.measure import cost_of
from tests.benchmarks.predict import FLAGS
from tests.support.agents import configure_advice, report_of
from tests.support.cluster import USER, Cluster, kind
from tests.support.postgres import Postgres
from tests.support.runs import START, run

NODES = 5000
# Each call starts munge, and one host cannot start thousands at once.
CONNECTIONS = 24


def longest_tracks():
    timeline = Timeline()
    for series, point in itertools.product(Series, range(MAX_POINTS)):
        timeline.add(series, random.uniform(100, 1000), point, point + 1)
    return timeline.tracks()


def simulate_nodes(site, first_id, over_s, ready):
    """One job ends on each node, evenly over that time."""
    # Real nodes would have processors of their own.
    os.nice(19)
    logging.disable()
    resource.setrlimit(resource.RLIMIT_NOFILE, (3 * NODES, 3 * NODES))
    settings, tracks, places = site.config.settings, longest_tracks(), threading.Semaphore(CONNECTIONS)

    def send(reports):
        with places:
            return ask(settings.advice, "node-reports", {"reports": reports})["refused"]

    spools = [Spool(site.directory / f"spools-{first_id}/{node}", 2**20) for node in range(NODES)]
    senders = [Sender(spool, send, settings.agent.interval) for spool in spools]
    for sender in senders:
        sender.start()
    time.sleep(SPREAD_S)
    ready.set()
    started = time.monotonic()
    for node, (spool, sender) in enumerate(zip(spools, senders, strict=True)):
        time.sleep(max(0, started + node * over_s / NODES - time.monotonic()))
        spool.append(report_of(run(first_id + node, submit_time=START), node=f"n{node}", tracks=tracks))
        sender.has_work.set()
    signal.pause()


def predict_s(site):
    return cost_of(site.command(*FLAGS, user=USER), env=site.environment).seconds


def measure(site, store, over_s):
    def stored():
        with store.transaction() as connection:
            return connection.scalar(sa.select(sa.func.count()).select_from(node_reports))

    before, ready, times_s = stored(), multiprocessing.Event(), []
    nodes = multiprocessing.Process(target=simulate_nodes, args=(site, before + 1, over_s, ready), daemon=True)
    nodes.start()
    ready.wait()
    started = time.monotonic()
    while stored() < before + NODES:
        times_s.append(predict_s(site))
        time.sleep(1)
    nodes.terminate()
    median, most = statistics.median(times_s), statistics.quantiles(times_s, n=20)[-1]
    print(f"{NODES} jobs end within {over_s} s: all stored after {time.monotonic() - started:.0f} s")
    print(f"  predict: median {median:.2f} s, 95th percentile {most:.2f} s, slowest {max(times_s):.2f} s")


def main():
    with Postgres() as postgres, Cluster(database=postgres.new_database()) as cluster:
        configure_advice(cluster)
        site = cluster.site.learn(3000, (kind("steady")._replace(spread=0.5), kind("other", uses_mib=3000)))
        site.start("advise").wait_for("advising")
        print(f"no reports: predict: median {statistics.median(predict_s(site) for _ in range(9)):.2f} s")
        store = Store(site.config.database_url)
        for over_s in (60, 0):
            measure(site, store, over_s)


if __name__ == "__main__":
    main()
