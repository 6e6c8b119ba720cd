"""Caps in flight: those on jobs that have been submitted and have not ended."""

from collections import Counter
from typing import Any

from msgspec import Struct, field

from feature_store.request import Request
from feature_store.resource import MEMORY, RESOURCES
from job_submit.policy.choice import Decision
from job_submit.policy.reasons import Reason

# Only a flood of submissions that never reach the queue comes near this. Past it, the oldest are forgotten.
MAX_SUBMISSIONS = 100_000


class Queued(Struct, frozen=True, gc=False, kw_only=True):
    """What the queue shows of one submission."""

    token: str
    family: int
    # Unfinished tasks, and for each resource how many of those still have our cap.
    tasks: int
    caps: tuple[int, int]


class QueueListing(Struct, frozen=True, kw_only=True):
    """One look at the queue, as the background process publishes it."""

    time: float
    submissions: list[Queued]


class _Submission(Struct, gc=False, kw_only=True):
    family: int
    seen_at: float
    caps: list[int]
    # The rest is known only of this engine's own decisions.
    tasks: int | None = None
    at_once: int | None = None
    ended: set[str] = field(default_factory=set)
    # Its owner, if its memory cap was unproven.
    unproven_for: str | None = None
    # Its caps were not applied, so the queue does not show them.
    in_shadow: bool = False


class CapsInFlight:
    def __init__(self) -> None:
        self._by_token: dict[str, _Submission] = {}
        # For each resource.
        self.by_family: list[Counter[int]] = [Counter() for _ in RESOURCES]
        self.totals = [0 for _ in RESOURCES]
        self.unproven_by_user: Counter[str] = Counter()

    def add(self, token: str, request: Request, decision: Decision, now: float, in_shadow: bool) -> None:
        if len(self._by_token) >= MAX_SUBMISSIONS:
            self.remove(next(iter(self._by_token)))
        self._by_token[token] = _Submission(
            family=request.family,
            seen_at=now,
            caps=[0, 0],
            tasks=request.tasks,
            at_once=request.at_once,
            unproven_for=None if decision.memory.proven else request.user,
            in_shadow=in_shadow,
        )
        choices = ((decision.memory, decision.memory.tasks), (decision.time, request.tasks))
        self._set(token, [tasks if choice.reason is Reason.CAPPED else 0 for choice, tasks in choices])

    def end(self, token: str, job_id: str) -> None:
        if (submission := self._by_token.get(token)) and submission.tasks:
            submission.ended.add(job_id)
            self._limit(token, submission.tasks - len(submission.ended))

    def observe(self, queued: Queued, time: float) -> None:
        submission = self._by_token.setdefault(queued.token, _Submission(family=queued.family, seen_at=0, caps=[0, 0]))
        submission.seen_at = time
        if submission.in_shadow:
            self._limit(queued.token, queued.tasks)
        else:
            self._set(queued.token, list(queued.caps))

    def forget_unseen(self, since: float) -> None:
        """The hook also runs for jobs that Slurm then rejects, and no ending ever comes for those."""
        for token in [token for token, each in self._by_token.items() if each.seen_at < since]:
            self.remove(token)

    def remove(self, token: str) -> None:
        if token in self._by_token:
            self._set(token, [0, 0])

    def _limit(self, token: str, tasks: int) -> None:
        self._set(token, [min(caps, tasks) for caps in self._by_token[token].caps])

    def _set(self, token: str, caps: list[int]) -> None:
        submission = self._by_token[token]
        # Waiting tasks get their request back at the first kill, so only those that can run at once are at stake.
        caps = [min(each, submission.at_once or each) for each in caps]
        for resource in RESOURCES:
            more = caps[resource] - submission.caps[resource]
            _change(self.by_family[resource], submission.family, more)
            self.totals[resource] += more
        if submission.unproven_for:
            _change(self.unproven_by_user, submission.unproven_for, caps[MEMORY] - submission.caps[MEMORY])
        submission.caps = caps
        if not any(caps):
            del self._by_token[token]


def _change(counts: Counter[Any], key: object, by: int) -> None:
    counts[key] += by
    if not counts[key]:
        del counts[key]
