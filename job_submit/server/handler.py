"""Answers one request: resolve, forecast, decide, record, reply. Nothing here waits for the store or the disk."""

import random
from bisect import bisect_left
from collections import Counter
from time import perf_counter, time

from msgspec.structs import replace

from feature_store.features.families import size_hints_in
from feature_store.journal.records import DecisionRecord, PolicyRecord
from feature_store.journal.segments import Journal
from feature_store.marker import Change, Marker, new_token
from feature_store.units import MINUTE
from job_submit.config.loading import Config
from job_submit.policy.choice import Decision
from job_submit.policy.reasons import Reason
from job_submit.policy.request import Request
from job_submit.server.evidence import pack_evidence
from job_submit.server.protocol import HookRequest, encode_reply, notice_of, parse_request
from job_submit.server.resolve import resolve
from job_submit.server.site_state import SiteState
from job_submit.state.problem_log import ProblemLog
from job_submit.state.status import LATENCY_BOUNDS_S, ServerStatus


class RequestHandler:
    def __init__(self, config: Config, known: SiteState, journal: Journal, problems: ProblemLog) -> None:
        self._known, self._journal, self._problems = known, journal, problems
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._latency_counts = [0] * (len(LATENCY_BOUNDS_S) + 1)
        self._latency_sum_s = 0.0
        self._bad_requests = 0
        self.adopt(config)

    def adopt(self, config: Config) -> None:
        self.config, self._policy_version, self._policy_recorded = config, config.policy_version, False
        self._known.engine.configure(config.settings)

    def record_policy(self, now: float) -> None:
        """Raises OSError. A policy is on record before any decision that names it."""
        if not self._policy_recorded:
            cluster = self._known.summary.cluster
            self._journal.append(
                PolicyRecord(
                    cluster=cluster, loaded_at=now, version=self._policy_version, settings=self.config.policy_text
                )
            )
            self._policy_recorded = True

    def answer(self, line: bytes) -> bytes:
        """An empty reply, like any other that the module cannot read, leaves the job unchanged."""
        started = perf_counter()
        try:
            reply = self.reply_to(parse_request(line), time())
        except Exception as error:
            self._bad_requests += 1
            # The request itself is not logged: it holds users' text.
            self._problems.report(
                "request", f"could not answer a request: {type(error).__name__}: {str(error)[:100]!r}"
            )
            return b""
        took_s = perf_counter() - started
        self._latency_counts[bisect_left(LATENCY_BOUNDS_S, took_s)] += 1
        self._latency_sum_s += took_s
        return reply

    def reply_to(self, hook: HookRequest, now: float) -> bytes:
        known, token = self._known, new_token(now)
        request, subject, allowance, comment = resolve(hook, known.limits(now), known.summary.cluster)
        settings, rule_numbers = self.config.rule_set.resolve(subject)
        if traits := known.command_line_traits(request.family):
            request = replace(request, traits=traits.union(request.traits))
        job = request.submission
        expected = known.forecaster.forecast(job, known.features.summaries, now)
        memory, time = decision = known.engine.submit(
            request,
            expected,
            token=token,
            now=now,
            settings=settings,
            site=known.site_for(subject, hook.job_id, self.config.settings, now),
            allowance=allowance,
            in_control_group=random.random() < settings.control_share,
        )
        marker = _marker(token, request, decision) if settings.mode == "enforce" else Marker(token, job.family)
        asked_mib = round(job.memory_mib) if job.memory_mib else None
        record = DecisionRecord(
            token=token,
            cluster=subject.cluster,
            time=now,
            user=subject.user,
            account=subject.account,
            partition=subject.partition,
            qos=subject.qos,
            name=subject.name,
            family=job.family,
            tasks=request.tasks,
            mode=settings.mode,
            reason=decision.reason,
            memory_reason=memory.reason,
            time_reason=time.reason,
            requested_memory_mib=asked_mib,
            memory_mib=round(memory.limit * request.units_per_node) if memory.limit else asked_mib,
            requested_time_limit_s=job.time_limit_s,
            time_limit_s=time.limit or job.time_limit_s,
            marker="" if settings.mode == "off" else str(marker),
            rules=",".join(map(str, rule_numbers)),
            model=known.model_version,
            policy=self._policy_version,
            size_hints=size_hints_in(comment),
            evidence=pack_evidence(expected),
        )
        try:
            self.record_policy(now)
            self._journal.append(record)
        except OSError as error:
            self.report_journal(error)
            known.engine.in_flight.remove(token)
            return encode_reply(hook.id)
        self._problems.clear("journal")
        self._counts[record.mode, record.memory_reason, record.time_reason] += 1
        tell = (marker.memory_mib or marker.minutes) and settings.notice and "workflow" not in request.traits
        return encode_reply(hook.id, marker, record.marker, notice_of(marker) if tell else "")

    def report_journal(self, error: OSError) -> None:
        self._problems.report(
            "journal",
            f"cannot write the journal in {self.config.state.journal} ({error.strerror}), so no job is changed. "
            "Free some space, or mend its permissions.",
        )

    def status(self, now: float) -> ServerStatus:
        decisions: Counter[str] = Counter()
        for (mode, of_memory, of_time), count in self._counts.items():
            decisions.update({f"{mode} memory {of_memory}": count, f"{mode} time {of_time}": count})
        return ServerStatus(
            time=now,
            policy=self._policy_version,
            model=self._known.model_version,
            feature_keys=len(self._known.features),
            journal_problem=self._problems.current.get("journal", ""),
            bad_requests=self._bad_requests,
            decisions=dict(decisions),
            latency_counts=list(self._latency_counts),
            latency_sum_s=self._latency_sum_s,
        )


def _marker(token: str, request: Request, decision: Decision) -> Marker:
    memory = minutes = None
    if decision.memory.limit:
        asked = 0 if Reason.WHOLE_NODE_MEMORY in request.traits else round(request.memory_mib or 0)
        memory = Change(asked, decision.memory.limit)
    if decision.time.limit:
        minutes = Change((request.time_limit_s or 0) // MINUTE, decision.time.limit // MINUTE)
    return Marker(token=token, family=request.family, memory_mib=memory, per_cpu=request.per_cpu, minutes=minutes)
