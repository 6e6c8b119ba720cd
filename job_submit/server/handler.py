"""Answers one request: resolve, forecast, decide, record, reply. Nothing here waits for the store or the disk."""

import random
from bisect import bisect_left
from collections import Counter
from contextlib import suppress
from time import perf_counter, time

import msgspec
from msgspec.structs import replace

from feature_store.journal.records import DecisionRecord, PolicyRecord
from feature_store.journal.segments import Journal
from feature_store.marker import Change, Marker, find_marker, new_token
from feature_store.request import Request
from feature_store.units import MINUTE
from job_submit.config.loading import Config
from job_submit.policy.choice import Decision, FrequencyDecision
from job_submit.policy.reasons import Reason
from job_submit.policy.traits import AWAITS_LOAN
from job_submit.server.evidence import pack_evidence
from job_submit.server.protocol import UNSET, HookRequest, LateSize, encode_reply, notice_of, parse_request, time_facts
from job_submit.server.resolve import resolve
from job_submit.server.site_state import SiteState
from job_submit.state.problem_log import ProblemLog
from job_submit.state.status import LATENCY_BOUNDS_S, ServerStatus

_NO_LATE_SIZE = msgspec.json.encode(LateSize())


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
        self._loaded_at = time()
        self._known.engine.configure(config.settings)

    def record_policy(self, now: float) -> None:
        """Raises OSError. A policy is on record before any decision that names it."""
        if not self._policy_recorded:
            cluster = self._known.snapshot.store_summary.cluster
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
        limits = known.limits(now)
        request = resolve(hook, limits, known.snapshot.store_summary.cluster)
        allowance = limits.allowance(request) if limits else None
        settings, rule_numbers = self.config.rule_set.resolve(request)
        if traits := known.command_line_traits(request.family):
            request = replace(request, traits=traits.union(request.traits))
        site = known.site_for(request, hook, self.config.settings, now)
        has_default = hook.minutes == UNSET and allowance and allowance.admits_time(request.time_limit_s)
        facts = time_facts(request.time_limit_s if has_default else None, site.time_min_is_soft or not limits)
        submitted = find_marker(hook.marker) if hook.waiting else None
        if hook.waiting and settings.mode != "enforce":
            return _NO_LATE_SIZE
        # Tasks with no marker are those of an array that the hook got no reply for.
        if hook.waiting and (not submitted or submitted.lent):
            request = replace(request, traits={AWAITS_LOAN, *request.traits})
        expected = known.forecaster.forecast(request, known.features.summaries, now)
        memory, time, _ = decision = known.engine.submit(
            request,
            expected,
            token=token,
            now=now,
            settings=settings,
            site=site,
            allowance=allowance,
            in_control_group=random.random() < settings.control_share,
            frequency_plan=known.snapshot.store_summary.frequency_plans.get(request.partition, {}).get(request.family),
        )
        # The guardian asks again at each look, so only a change is recorded.
        if hook.waiting and not memory.tasks:
            return _NO_LATE_SIZE
        is_planned = time.reason is Reason.PLANNED
        marker = _marker(token, request, decision) if settings.mode == "enforce" else Marker(token, request.family)
        asked_mib = round(request.memory_mib) if request.memory_mib else None
        record = DecisionRecord(
            token=token,
            cluster=request.cluster,
            time=now,
            user=request.user,
            account=request.account,
            partition=request.partition,
            qos=request.qos,
            name=request.name,
            family=request.family,
            tasks=memory.tasks if hook.waiting else request.tasks,
            mode=settings.mode,
            reason=decision.reason,
            memory_reason=memory.reason,
            time_reason=time.reason,
            requested_memory_mib=asked_mib,
            memory_mib=round(memory.limit * request.units_per_node) if memory.limit else asked_mib,
            requested_time_limit_s=request.time_limit_s,
            time_limit_s=request.time_limit_s if is_planned else time.limit or request.time_limit_s,
            marker="" if settings.mode == "off" else str(marker),
            rules=",".join(map(str, rule_numbers)),
            model=known.model_version,
            policy=self._policy_version,
            size_hints=request.size_hints,
            script=request.script,
            evidence=pack_evidence(expected),
            lent=memory.reason is Reason.LENT,
            planned_time_s=time.limit if is_planned else None,
            follows=submitted.token if submitted else None,
        )
        if decision.frequency:
            record, marker = _with_frequency(record, marker, decision.frequency)
        try:
            self.record_policy(now)
            self._journal.append(record)
        except OSError as error:
            self.report_journal(error)
            known.engine.in_flight.remove(token)
            return _NO_LATE_SIZE if hook.waiting else encode_reply(hook.id, facts)
        self._problems.clear("journal")
        self._counts[record.mode, record.memory_reason, record.time_reason] += 1
        if hook.waiting:
            return msgspec.json.encode(LateSize(tasks=memory.tasks, marker=record.marker))
        if marker.time_cap and not site.guardian_alive:
            # With no guardian to list the jobs that may time out, the epilog must look at them all.
            with suppress(OSError):
                self.config.state.near_limit.touch()
        changed = (decision.changes_job and settings.mode == "enforce") or marker.frequency
        tell = changed and settings.notice and "workflow" not in request.traits
        return encode_reply(hook.id, facts, marker, record.marker, notice_of(marker) if tell else "")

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
            loaded_at=self._loaded_at,
            policy=self._policy_version,
            model=self._known.model_version,
            feature_keys=len(self._known.features),
            journal_problem=self._problems.current.get("journal", ""),
            bad_requests=self._bad_requests,
            decisions=dict(decisions),
            latency_counts=list(self._latency_counts),
            latency_sum_s=self._latency_sum_s,
        )


def _with_frequency(record: DecisionRecord, marker: Marker, chosen: FrequencyDecision) -> tuple[DecisionRecord, Marker]:
    if chosen.mode == "enforce":
        marker = replace(marker, frequency=chosen.lower)
    record = replace(record, marker=str(marker), energy_mode=chosen.mode, energy_reason=chosen.reason)
    if plan := chosen.plan:
        record = replace(
            record,
            frequency_mhz=plan.frequency_mhz,
            expected_saving=plan.expected_saving,
            expected_slowdown=plan.expected_slowdown,
        )
    return record, marker


def _marker(token: str, request: Request, decision: Decision) -> Marker:
    memory = minutes = None
    if decision.memory.limit:
        asked = 0 if Reason.WHOLE_NODE_MEMORY in request.traits else round(request.asked_mib or 0)
        memory = Change(asked, decision.memory.limit)
    if decision.time.limit:
        minutes = Change((request.time_limit_s or 0) // MINUTE, decision.time.limit // MINUTE)
    is_planned = decision.time.reason is Reason.PLANNED
    return Marker(
        token=token,
        family=request.family,
        memory_mib=memory,
        per_cpu=request.per_cpu,
        minutes=None if is_planned else minutes,
        planned_minutes=minutes if is_planned else None,
        late_mib=round(request.asked_mib or 0) if decision.memory.may_size_late else None,
        lent=decision.memory.reason is Reason.LENT or decision.memory.awaits_loan,
    )
