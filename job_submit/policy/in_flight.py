"""Caps in flight: those on jobs that have been submitted and have not ended."""

from collections import Counter

from msgspec import Struct, field

from feature_store.resource import RESOURCES

# Only a flood of submissions that never reach the queue comes near this. Past it, the oldest are forgotten.
MAX_SUBMISSIONS = 100_000


class Queued(Struct, frozen=True, gc=False, kw_only=True, tag=True):
    """What the guardian saw of one submission in the queue."""

    token: str
    family: int
    time: float
    # Unfinished tasks, and for each resource how many of those still have our cap.
    tasks: int
    caps: tuple[int, int]


class QueueListing(Struct, frozen=True, kw_only=True):
    """One look at the queue, as the guardian publishes it."""

    time: float
    submissions: list[Queued]


class QueueListed(Struct, frozen=True, tag=True):
    """Every submission up to this time that is still in the queue has been reported since."""

    time: float


class _Submission(Struct, gc=False, kw_only=True):
    family: int
    seen_at: float
    caps: list[int]
    # None if another server decided it, so that only the queue tells of it.
    tasks: int | None = None
    ended: set[str] = field(default_factory=set)
    # Its caps were not applied, so the queue does not show them.
    in_shadow: bool = False


class CapsInFlight:
    def __init__(self) -> None:
        self._by_token: dict[str, _Submission] = {}
        self._by_family: list[Counter[int]] = [Counter() for _ in RESOURCES]

    def of_family(self, family: int) -> list[int]:
        """For each resource."""
        return [counts.get(family, 0) for counts in self._by_family]

    def add(self, token: str, family: int, now: float, tasks: int, capped: list[bool], in_shadow: bool) -> None:
        if len(self._by_token) >= MAX_SUBMISSIONS:
            self.remove(next(iter(self._by_token)))
        self._by_token[token] = _Submission(family=family, seen_at=now, caps=[0, 0], tasks=tasks, in_shadow=in_shadow)
        self._set(token, [tasks * each for each in capped])

    def end(self, token: str, job_id: str) -> None:
        if (submission := self._by_token.get(token)) and submission.tasks:
            submission.ended.add(job_id)
            self._limit(token, submission.tasks - len(submission.ended))

    def observe(self, queued: Queued) -> None:
        submission = self._by_token.setdefault(queued.token, _Submission(family=queued.family, seen_at=0, caps=[0, 0]))
        submission.seen_at = queued.time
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
        for counts, before, after in zip(self._by_family, submission.caps, caps, strict=True):
            counts[submission.family] += after - before
            if not counts[submission.family]:
                del counts[submission.family]
        submission.caps = caps
        if not any(caps):
            del self._by_token[token]
