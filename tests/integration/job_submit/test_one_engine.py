"""One history gives the same decisions in a replay, on an enforcing server and on a server in shadow mode."""

import random
from collections import Counter, defaultdict
from functools import cache

import pytest
from msgspec.structs import replace

from feature_store.db.decision_queries import read_log
from feature_store.db.ingest import refresh_all_features, store_runs
from feature_store.db.store import Store
from feature_store.journal.segments import Journal
from feature_store.marker import find_marker
from feature_store.original_request import with_original_request
from feature_store.request import Waiting
from feature_store.slurm.limits import NodeKind
from job_submit.cli.demo.history import generated_limits
from job_submit.guardian.store_sync import StoreSync
from job_submit.policy.in_flight import Queued, QueueListing
from job_submit.replay.playback import replay
from job_submit.server.handler import RequestHandler
from job_submit.server.protocol import HookRequest
from job_submit.server.site_state import SiteState
from job_submit.state.problem_log import ProblemLog
from tests.support.runs import START, run
from tests.support.site import Site
from trainer.training.from_store import train_cluster

SETTINGS = {
    "cluster": "demo",
    "require_guardian": False,
    "guardian": {"backoff": "3:00:00"},
    "replay": {"max_memory": "256G"},
}
# The site's nodes lend, and its Slurm has soft time limits.
POLICIES = {"hard": {"memory": {"lend": False}, "time": {"soft": False}}, "soft": {}}
PAST_RUNS, HOUR = 100, 3600
ARRAY_AT, TASKS = START + 112 * HOUR, 60
# The guardian's first look after the array's first task has ended.
LOOK_AT = ARRAY_AT + 610


def history():
    """After the past come a burst, a job that needs more than most, more of both families, and an array.

    Among them are a newcomer's job, and a family that is too brief to measure.
    """
    noise = random.Random(0)
    jobs = [(hour * HOUR, f"user{hour % 2}", 1000) for hour in range(PAST_RUNS)]
    jobs += [(101 * HOUR + second, "user0", 1000) for second in range(45)]
    jobs += [(103 * HOUR, "user1", 7000), *((hour * HOUR, f"user{hour % 2}", 1000) for hour in range(104, 107))]
    jobs += [(109 * HOUR, "newcomer", 1000), (110 * HOUR, "user0", 1000)]
    runs = [
        run(number, submit_time=START + at, user=user, elapsed_s=600, peak_memory_mib=mib * noise.uniform(0.95, 1))
        for number, (at, user, mib) in enumerate(jobs, start=1)
    ]
    brief = {"user": "user2", "name": "touch", "elapsed_s": 2, "peak_memory_mib": None, "peak_trusted": False}
    runs += [run(500 + n, submit_time=START + 111 * HOUR + 100 * n, **brief) for n in range(2)]
    for task in range(TASKS):
        job = run(submit_time=ARRAY_AT, user="user0", elapsed_s=600, peak_memory_mib=950.0)
        start = ARRAY_AT + HOUR * bool(task)
        runs.append(replace(job, job_id=f"900_{task}", start_time=start, end_time=start + 600))
    return runs


def as_accounted(job, marker):
    """The runs that Slurm would record. A killed job is rerun as it was asked for."""
    cap = marker.memory_cap
    if not cap or marker.lent or (job.peak_memory_mib or 0) <= cap.applied:
        return [with_original_request(replace(job, requested_memory_mib=cap.applied if cap else 8192.0), marker)]
    rerun = replace(job, submit_time=job.end_time, start_time=job.end_time, end_time=job.end_time + job.elapsed_s)
    return [with_original_request(each, marker) for each in (replace(job, state="REQUEUED", killed_at_mib=1.0), rerun)]


def soft_limits(now):
    limits = generated_limits(now)
    nodes = (NodeKind(memory_mib=256 * 1024, cpus=64, threads_per_core=1, count=4),)
    partitions = {name: replace(each, nodes=nodes, nodes_lend=True) for name, each in limits.partitions.items()}
    return replace(limits, partitions=partitions, time_min_is_soft=True)


def has_time_cap(job):
    return 0 < (job.applied_time_limit_s or 0) < job.time_limit_s


def queued(runs):
    """What squeue would show. A killed run and its rerun are one job."""
    by_token = defaultdict(dict)
    for each in runs:
        by_token[each.token][each.job_id] = each
    return [
        Queued(
            token=token,
            family=next(iter(tasks.values())).family,
            tasks=len(tasks),
            caps=(sum(each.memory_capped for each in tasks.values()), sum(map(has_time_cap, tasks.values()))),
        )
        for token, tasks in by_token.items()
        if token
    ]


def served(jobs, mode, policy):
    """The real handler, journal, store and training, with the history's clock in place of the wall's."""
    with Site(mode=mode, **SETTINGS | POLICIES[policy]) as site:
        config, journal = site.pretend_slurm().config, Journal(site.state.journal)
        store, known = Store(config.database_url), SiteState(site.state, config.settings, ProblemLog())
        sync, handler = (
            StoreSync(config, ProblemLog(), known.features),
            RequestHandler(config, known, journal, ProblemLog()),
        )
        unfinished = jobs[:PAST_RUNS]

        def ask(job, now, **more):
            journal.close()
            sync.deliver_journal()
            store_runs(store, [each for each in unfinished if each.end_time < now], "demo", now)
            unfinished[:] = [each for each in unfinished if each.end_time >= now]
            refresh_all_features(store)
            train_cluster(store, "demo", now, only_if_due=True)
            sync.limits = soft_limits(now)
            sync.refresh(now)
            sync.files.write(queue=QueueListing(time=now, submissions=queued(unfinished)))
            known.adopt(*known.load(now))
            while known.count_some_caps():
                pass
            hook = HookRequest(protocol=1, id="1", user=job.user, name=job.name, mib_per_node=8192, minutes=120, **more)
            return find_marker(handler.reply_to(hook, now).decode())

        for job in jobs[PAST_RUNS:-TASKS]:
            marker = ask(job, job.submit_time)
            unfinished += as_accounted(job, marker)
        marker = ask(jobs[-TASKS], ARRAY_AT, array=f"0-{TASKS - 1}")
        unfinished += as_accounted(jobs[-TASKS], marker)
        if marker.late_mib:
            waiting = Waiting(running=0, starting=0)
            ask(jobs[-1], LOOK_AT, marker=str(marker), waiting_tasks=TASKS - 1, waiting=waiting, requeue=1)
        journal.close()
        sync.deliver_journal()
        with store.transaction() as connection:
            log = list(read_log(connection))
    decided = [
        (each["memory_mib"], each["planned_time_s"] or each["time_limit_s"], each["reason"])
        for each in log
        if not each["follows"]
        for _ in range(each["tasks"])
    ]
    late = [(each["memory_mib"], each["tasks"]) for each in log if each["follows"]]
    return decided, late, known.engine.outcomes.spent


@cache
def replayed(policy):
    with Site(**SETTINGS | POLICIES[policy]) as site:
        (jobs,) = replay(history(), [site.config])
    return jobs[PAST_RUNS:]


def outcome(job):
    return job.memory_mib, job.time_limit_s, job.reason


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_the_server_makes_hard_caps_as_the_replay_does(mode):
    jobs = replayed("hard")
    reasons = " ".join(job.reason for job in jobs)
    assert all(reason in reasons for reason in ("capped", "memory:burst", "backed_off", "little_history"))
    decided, late, spent = served(history(), mode, "hard")
    for job, (*limits, reason) in zip(jobs[: 1 - TASKS], decided, strict=False):
        assert limits == [job.memory_mib, job.time_limit_s]
        # Only an enforcing server learns from the limits under which brief runs complete, so it has other reasons.
        assert reason == job.reason or (mode == "enforce" and not job.run.peak_trusted)
    assert len(decided) == len(jobs)
    assert spent.killed == sum(job.killed for job in jobs) == 1
    sized = Counter(job.memory_mib for job in jobs[-TASKS:] if job.memory_capped)
    assert 0 < sized.total() < TASKS
    # The guardian sizes no job in shadow mode.
    assert late == (list(sized.items()) if mode == "enforce" else [])


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_the_server_lends_and_plans_as_the_replay_does(mode):
    jobs = replayed("soft")
    assert all(job.lent for job in jobs)
    assert all(job.planned for job in jobs[-TASKS:])
    decided, late, spent = served(history(), mode, "soft")
    assert decided == list(map(outcome, jobs))
    assert (late, spent.killed, spent.borrowed > 0) == ([], 0, True)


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
