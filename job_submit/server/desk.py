"""Answers one request: resolve, forecast, decide, record, reply. Nothing here waits for the store or the disk."""

import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from time import perf_counter, time

from msgspec.structs import replace

from feature_store.families import size_hints_in
from feature_store.journal import Journal
from feature_store.log_records import DecisionRecord, PolicyRecord
from feature_store.marker import Change, Marker, new_token
from feature_store.units import MINUTE
from job_submit.bulletins import LATENCY_BOUNDS_S, ServerStatus
from job_submit.complaints import Complaints
from job_submit.policy.config import Config
from job_submit.policy.decide import Decision, Policy, decide
from job_submit.policy.reasons import Reason
from job_submit.policy.request import Request
from job_submit.server.evidence import pack_evidence
from job_submit.server.knowledge import Knowledge
from job_submit.server.listener import Send
from job_submit.server.protocol import encode_reply, notice_of, parse_request
from job_submit.server.resolve import resolve
from trainer.forecast import forecast


class Desk:
    def __init__(self, config: Config, knowledge: Knowledge, journal: Journal, complaints: Complaints) -> None:
        self._knowledge, self._journal, self._complaints = knowledge, journal, complaints
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._latency_counts = [0] * (len(LATENCY_BOUNDS_S) + 1)
        self._latency_sum_s = 0.0
        self._bad_requests = 0
        self.adopt(config)

    def adopt(self, config: Config) -> None:
        self.config, self._policy_version, self._policy_recorded = config, config.policy_version, False

    def record_policy(self, now: float) -> None:
        """Raises OSError. A policy is on record before any decision that names it."""
        if not self._policy_recorded:
            cluster = self._knowledge.briefing.cluster
            self._journal.append(PolicyRecord(cluster, now, self._policy_version, self.config.policy_text))
            self._policy_recorded = True

    def answer(self, line: bytes, send: Send) -> None:
        """An empty reply, like any other that the module cannot read, leaves the job unchanged."""
        started, replies = perf_counter(), self._replies(line, time())
        try:
            reply = next(replies)
        except Exception as error:
            self._bad_requests += 1
            # The request itself is not logged: it holds users' text.
            self._complaints.report(
                "request", f"could not answer a request: {type(error).__name__}: {str(error)[:100]!r}"
            )
            return send(b"")
        send(reply)
        took_s = perf_counter() - started
        next(replies, None)
        self._latency_counts[bisect_left(LATENCY_BOUNDS_S, took_s)] += 1
        self._latency_sum_s += took_s

    def _replies(self, line: bytes, now: float) -> Iterator[bytes]:
        """Yields the one reply. What follows it can wait until the reply has gone."""
        hook = parse_request(line)
        known = self._knowledge
        request, subject, allowance, comment = resolve(hook, known.limits(now), known.briefing.cluster)
        settings, rule_numbers = self.config.rulebook.resolve(subject)
        job = request.submission
        expected = forecast(job, known.features.summaries, known.model, now)
        standing = known.ledger.standing(job, expected, now)
        site = known.site(self.config.settings, now)
        if traits := known.command_line_traits(job.family):
            request = replace(request, traits=traits.union(request.traits))
        decision = decide(
            request, expected, Policy(settings, site, allowance, standing, random.random() < settings.control_share)
        )

        token = new_token(now)
        marker = _marker(token, request, decision) if settings.mode == "enforce" else Marker(token, job.family)
        marker_text = "" if settings.mode == "off" else str(marker)
        asked_mib = round(job.memory_mib) if job.memory_mib else None
        record = DecisionRecord(
            token,
            subject.cluster,
            now,
            subject.user,
            subject.account,
            subject.partition,
            subject.qos,
            subject.name,
            job.family,
            request.tasks,
            settings.mode,
            decision.reason,
            decision.memory.reason,
            decision.time.reason,
            asked_mib,
            round(decision.memory.limit * request.units_per_node) if decision.memory.limit else asked_mib,
            job.time_limit_s,
            decision.time.limit or job.time_limit_s,
            marker_text,
            ",".join(map(str, rule_numbers)),
            known.model.stored.version if known.model else None,
            self._policy_version,
            size_hints_in(comment),
            pack_evidence(expected),
        )
        try:
            self.record_policy(now)
            self._journal.append(record)
        except OSError as error:
            self.report_journal(error)
            yield encode_reply(hook.id)
            return
        tell = (marker.memory_mib or marker.minutes) and settings.notice and "workflow" not in request.traits
        yield encode_reply(hook.id, marker, marker_text, notice_of(marker) if tell else "")

        self._complaints.clear("journal")
        self._counts[record.mode, record.memory_reason, record.time_reason] += 1
        known.ledger.note_attempt(job, expected, now)
        memory_caps, time_caps = request.tasks * bool(marker.memory_cap), request.tasks * bool(marker.time_cap)
        if memory_caps or time_caps:
            known.note_caps(job.family, memory_caps, time_caps, now)

    def report_journal(self, error: OSError) -> None:
        self._complaints.report(
            "journal",
            f"cannot write the journal in {self.config.state.journal} ({error.strerror}), so no job is changed. "
            "Free some space, or mend its permissions.",
        )

    def status(self, now: float) -> ServerStatus:
        decisions: Counter[str] = Counter()
        for (mode, of_memory, of_time), count in self._counts.items():
            decisions.update({f"{mode} memory {of_memory}": count, f"{mode} time {of_time}": count})
        model = self._knowledge.model
        return ServerStatus(
            time=now,
            policy=self._policy_version,
            model=model.stored.version if model else None,
            feature_keys=len(self._knowledge.features),
            journal_problem=self._complaints.current.get("journal", ""),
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
    return Marker(token, request.family, memory, request.per_cpu, minutes)
