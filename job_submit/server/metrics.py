"""Prometheus metrics, which the server gives from its snapshot and from what both daemons publish."""

import time
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from feature_store.errors import SlurmfitError
from feature_store.journal.segments import backlog_bytes
from feature_store.slurm.load import Load
from job_submit.config.loading import Config
from job_submit.server.snapshot import Snapshot
from job_submit.state.directory import read_published
from job_submit.state.status import LATENCY_BOUNDS_S, LOAD_VALID_S, Heartbeat, ServerStatus


def serve_metrics(port: int, latest: Callable[[], tuple[Config, Snapshot]]) -> None:
    registry = CollectorRegistry()
    registry.register(_SiteCollector(latest))
    try:
        start_http_server(port, "127.0.0.1", registry)
    except OSError as error:
        raise SlurmfitError(f"cannot serve metrics on port {port}: {error.strerror}. Set `metrics_port`.") from None


class _SiteCollector(Collector):
    def __init__(self, latest: Callable[[], tuple[Config, Snapshot]]) -> None:
        self._latest = latest

    def collect(self) -> Iterator[Metric]:
        (config, snapshot), now = self._latest(), time.time()
        state, settings, summary, spent = config.state, config.settings, snapshot.store_summary, snapshot.outcomes.spent
        status = read_published(state.server_status, ServerStatus) or ServerStatus()
        heartbeat, limits = read_published(state.heartbeat, Heartbeat), snapshot.limits

        decisions = CounterMetricFamily("slurmfit_decisions", "Decisions.", labels=["mode", "resource", "reason"])
        for labels, count in status.decisions.items():
            decisions.add_metric(labels.split(), count)
        yield decisions
        counts = accumulate(status.latency_counts or [0] * (len(LATENCY_BOUNDS_S) + 1))
        buckets = list(zip([*map(str, LATENCY_BOUNDS_S), "+Inf"], counts, strict=True))
        yield HistogramMetricFamily("slurmfit_decision_seconds", "Time to decide.", buckets, status.latency_sum_s)
        yield CounterMetricFamily("slurmfit_bad_requests", "Requests that got no answer.", status.bad_requests)

        harm = GaugeMetricFamily("slurmfit_harm_ratio", "Harm over the budget's window.", labels=["kind"])
        budget = GaugeMetricFamily("slurmfit_budget_ratio", "The configured budget.", labels=["kind"])
        for kind, share, allowed in (
            ("killed", spent.killed_share, settings.memory.max_killed),
            ("core_hours_lost", spent.lost_share, settings.memory.max_core_hours_lost),
            ("extended", spent.extended_share, settings.time.budget(bool(limits and limits.time_min_is_soft))),
        ):
            harm.add_metric([kind], share)
            budget.add_metric([kind], allowed)
        yield from (harm, budget)
        interventions = GaugeMetricFamily("slurmfit_interventions", "Guardian's acts in that window.", labels=["kind"])
        for kind, count in summary.events.items():
            interventions.add_metric([kind], count)
        yield interventions
        loans = GaugeMetricFamily("slurmfit_loans", "Loans in that window that borrowed or paused.", labels=["kind"])
        loans.add_metric(["borrowed"], spent.borrowed)
        loans.add_metric(["paused"], spent.paused)
        yield loans
        yield from _load_metrics(read_published(state.load, Load) or Load(), now)

        for name, meaning, value in (
            ("ingest_lag_seconds", "Time since ingest last ran.", now - summary.ingested_at),
            ("model_age_seconds", "Time since the model was trained or checked.", now - summary.model_checked_at),
            ("model_version", "The model being served; 0 for none.", status.model or 0),
            ("server_lag_seconds", "Time since the server's loop last reported.", now - status.time),
            ("jobs_at_stake", "Unfinished jobs with a hard memory cap.", status.jobs_at_stake),
            ("journal_backlog_bytes", "Records that have not reached the store.", backlog_bytes(state.journal)),
            ("journal_writable", "Whether decisions can be recorded.", not status.journal_problem),
            ("store_up", "Whether the store answers.", snapshot.last_round.store_up),
            ("guardian_up", "Whether the guardian is alive.", heartbeat is not None and now < heartbeat.fresh_until),
            ("enforcing", "Whether the site-wide mode is enforce.", settings.mode == "enforce"),
        ):
            yield GaugeMetricFamily(f"slurmfit_{name}", meaning, float(value))


def _load_metrics(load: Load, now: float) -> Iterator[Metric]:
    cpus = GaugeMetricFamily("slurmfit_cpus", "Busy, stranded and idle CPUs.", labels=["partition", "state"])
    jobs = GaugeMetricFamily("slurmfit_waiting_jobs", "Jobs that wait for nodes.", labels=["partition"])
    waits = GaugeMetricFamily("slurmfit_wait_seconds", "How long those have waited.", labels=["partition", "kind"])
    # While Slurm does not answer, a graph should show a gap.
    for name, each in load.partitions.items() if now - load.time < LOAD_VALID_S else ():
        for state, count in (("busy", each.busy_cpus), ("stranded", each.stranded_cpus), ("idle", each.idle_cpus)):
            cpus.add_metric([name, state], count)
        jobs.add_metric([name], each.waiting_jobs)
        waits.add_metric([name, "mean"], each.mean_wait_s)
        waits.add_metric([name, "longest"], each.longest_wait_s)
    yield from (cpus, jobs, waits)
