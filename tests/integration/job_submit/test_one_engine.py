"""One history gives the same decisions in a replay, on an enforcing server and on a server in shadow mode."""

import random
from copy import deepcopy

import pytest
from msgspec.structs import replace

from feature_store.db.decision_queries import read_log
from feature_store.db.ingest import refresh_all_features, store_runs
from feature_store.db.store import Store
from feature_store.journal.segments import Journal
from feature_store.marker import find_marker
from feature_store.original_request import with_original_request
from job_submit.cli.demo.history import generated_limits
from job_submit.replay.playback import replay
from job_submit.server.handler import RequestHandler
from job_submit.server.protocol import HookRequest
from job_submit.server.site_state import SiteState
from job_submit.server.store_sync import StoreSync
from job_submit.state.directory import publish
from job_submit.state.problem_log import ProblemLog
from tests.support.runs import START, run
from tests.support.site import Site
from trainer.training.from_store import train_cluster

SETTINGS = {"cluster": "demo", "require_guardian": False, "guardian": {"backoff": "3:00:00"}}
PAST_RUNS, HOUR = 100, 3600


def history():
    """After the past come a burst, a job that needs more than its cap, and more of both families."""
    noise = random.Random(0)
    jobs = [(hour * HOUR, f"user{hour % 2}", 1000) for hour in range(PAST_RUNS)]
    jobs += [(101 * HOUR + second, "user0", 1000) for second in range(45)]
    jobs += [(103 * HOUR, "user1", 7000), *((hour * HOUR, f"user{hour % 2}", 1000) for hour in range(104, 107))]
    jobs += [(110 * HOUR, "user0", 1000)]
    return [
        run(number, submit_time=START + at, user=user, elapsed_s=600, peak_memory_mib=mib * noise.uniform(0.95, 1))
        for number, (at, user, mib) in enumerate(jobs, start=1)
    ]


def as_accounted(job, marker):
    """The runs that Slurm would record. A killed job is rerun as it was asked for."""
    cap = marker.memory_cap
    if not cap or job.peak_memory_mib <= cap.applied:
        return [with_original_request(replace(job, requested_memory_mib=cap.applied if cap else 8192.0), marker)]
    rerun = replace(job, submit_time=job.end_time, start_time=job.end_time, end_time=job.end_time + job.elapsed_s)
    return [with_original_request(each, marker) for each in (replace(job, state="REQUEUED", killed_at_mib=1.0), rerun)]


def served(jobs, mode):
    """The real handler, journal, store and training, with the history's clock in place of the wall's."""
    with Site(mode=mode, **SETTINGS) as site:
        config, journal = site.pretend_slurm().config, Journal(site.state.journal)
        store, known = Store(config.database_url), SiteState(site.state, config.settings, ProblemLog())
        sync, handler = (
            StoreSync(config, known.features, lambda update: known.engine.update(deepcopy(update))),
            RequestHandler(config, known, journal, ProblemLog()),
        )
        unfinished = jobs[:PAST_RUNS]
        for job in jobs[PAST_RUNS:]:
            now = job.submit_time
            journal.close()
            sync.deliver_journal()
            store_runs(store, [each for each in unfinished if each.end_time < now], "demo", now)
            unfinished = [each for each in unfinished if each.end_time >= now]
            refresh_all_features(store)
            train_cluster(store, "demo", now, only_if_due=True)
            publish(site.state.limits, generated_limits(now))
            sync.refresh(now)
            known.refresh(config.settings, now)
            hook = HookRequest(protocol=1, id="1", user=job.user, name=job.name, mib_per_node=8192, minutes=120)
            unfinished += as_accounted(job, find_marker(handler.reply_to(hook, now).decode()))
        journal.close()
        sync.deliver_journal()
        with store.transaction() as connection:
            decided = [(each["memory_mib"], each["time_limit_s"], each["reason"]) for each in read_log(connection)]
        return decided, known.engine.outcomes.spent


@pytest.fixture(scope="module")
def replayed():
    with Site(**SETTINGS) as site:
        (jobs,) = replay(history(), [site.config])
    return jobs[PAST_RUNS:]


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_the_server_decides_as_the_replay_does(replayed, mode):
    reasons = " ".join(job.reason for job in replayed)
    assert all(reason in reasons for reason in ("capped", "memory:burst", "backed_off"))
    decided, spent = served(history(), mode)
    assert decided == [(job.memory_mib, job.time_limit_s, job.reason) for job in replayed]
    assert (spent.killed, spent.jobs) == (sum(job.killed for job in replayed), len(history()) - 1)
    assert spent.killed == 1


def test_a_burst_gets_as_many_caps_in_shadow_mode_as_when_enforced(site):
    site.configure(cluster="demo", require_guardian=False)
    server = site.learn().pretend_slurm().serve()
    for mode in ("shadow", "enforce"):
        server.stop()
        site.configure(mode=mode)
        server = site.serve()
        for _ in range(100):
            site.ask()
    capped = [entry["mode"] for entry in site.json("log") if entry["memory_mib"] < 8192]
    assert 0 < capped.count("shadow") == capped.count("enforce") < 100
