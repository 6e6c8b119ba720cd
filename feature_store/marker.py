"""The mark that the hook adds to the AdminComment of a job that is changed, or may be while it waits.

    slurmfit:TOKEN:FAMILY[:m8192n-300][:t120-5][:p120-5][:l8192n][:lent][:over][:f1600-120-180]

`m` gives the owner's memory request in MiB, its form (n per node, c per CPU) and what was applied. `t` gives
the same for time, in minutes. That is enough to undo a change from the queue alone. `p` is like `t`, but the second
figure is only what the scheduler plans with. `l` gives the request of a job whose memory may be sized while it waits;
the guardian then writes the `m` part.
`lent` makes the `m` part a loan; with only an `l` part, the job may get a loan but no hard cap. A node adds `over` when
the job was killed at its owner's own request.
`f` gives a lower CPU frequency in MHz, the owner's time limit, and the longest that so much work can then take. It is
last, so that the nodes' plugin need not know it.
"""

import random
import re

from msgspec import Struct

_PATTERN = re.compile(
    r"slurmfit:(?P<token>[0-9a-f]{18}):(?P<family>[0-7][0-9a-f]{15})"
    r"(?::m(?P<m>\d{1,10})(?P<form>[nc])-(?P<m_applied>[1-9]\d{0,9}))?"
    r"(?::t(?P<t>\d{1,7})-(?P<t_applied>[1-9]\d{0,6}))?"
    r"(?::p(?P<p>\d{1,7})-(?P<p_applied>[1-9]\d{0,6}))?"
    r"(?::l(?P<late>[1-9]\d{0,9})(?P<late_form>[nc]))?"
    r"(?P<lent>:lent)?(?P<over>:over)?"
    r"(?::f(?P<mhz>[1-9]\d{0,4})-(?P<f>[1-9]\d{0,6})-(?P<f_longest>[1-9]\d{0,6}))?",
    re.ASCII,
)
# Of one with no part after the family. It is recorded with its decision, but never written on a job.
PLAIN_LENGTH = len("slurmfit::") + 18 + 16
# In a marker's place on an array for which the hook got no reply: its memory request, or 0, and its traits.
UNANSWERED = re.compile(r"slurmfit:unanswered:(?P<mib>\d{1,10})(?P<form>[nc])(?P<traits>[a-z_,]*)", re.ASCII)
# Notes in the job's Comment. The first tells slurmfit-task-prolog that the `f` part no longer holds.
FREQUENCY_NOTE = "slurmfit restored the CPU frequency"
RERUN_NOTE = "slurmfit reran this job"


class Change(Struct, frozen=True, gc=False):
    requested: int
    applied: int


class LowerFrequency(Struct, frozen=True, gc=False, kw_only=True):
    mhz: int
    own_minutes: int
    longest_minutes: int


class Marker(Struct, frozen=True, gc=False):
    token: str
    family: int
    memory_mib: Change | None = None
    per_cpu: bool = False
    minutes: Change | None = None
    planned_minutes: Change | None = None
    late_mib: int | None = None
    lent: bool = False
    over: bool = False
    frequency: LowerFrequency | None = None

    def __str__(self) -> str:
        text = f"slurmfit:{self.token}:{self.family.to_bytes(8).hex()}"
        form = "c" if self.per_cpu else "n"
        if self.memory_mib:
            text += f":m{self.memory_mib.requested}{form}-{self.memory_mib.applied}"
        if self.minutes:
            text += f":t{self.minutes.requested}-{self.minutes.applied}"
        if self.planned_minutes:
            text += f":p{self.planned_minutes.requested}-{self.planned_minutes.applied}"
        if self.late_mib:
            text += f":l{self.late_mib}{form}"
        text += ":lent" * self.lent + ":over" * self.over
        if lower := self.frequency:
            text += f":f{lower.mhz}-{lower.own_minutes}-{lower.longest_minutes}"
        return text

    @property
    def memory_cap(self) -> Change | None:
        change = self.memory_mib
        # A request of 0 is the whole node.
        return change if change and (change.applied < change.requested or not change.requested) else None

    @property
    def time_cap(self) -> Change | None:
        return self.minutes if self.minutes and self.minutes.applied < self.minutes.requested else None


def find_marker(admin_comment: str) -> Marker | None:
    match = _PATTERN.search(admin_comment)
    if not match:
        return None

    def change(part: str) -> Change | None:
        return Change(int(match[part]), int(match[f"{part}_applied"])) if match[part] else None

    frequency = None
    if match["mhz"]:
        mhz, own, longest = map(int, match.group("mhz", "f", "f_longest"))
        frequency = LowerFrequency(mhz=mhz, own_minutes=own, longest_minutes=longest)
    return Marker(
        token=match["token"],
        family=int(match["family"], 16),
        memory_mib=change("m"),
        per_cpu="c" in (match["form"], match["late_form"]),
        minutes=change("t"),
        planned_minutes=change("p"),
        late_mib=int(match["late"]) if match["late"] else None,
        lent=bool(match["lent"]),
        over=bool(match["over"]),
        frequency=frequency,
    )


def with_marker(admin_comment: str, marker: Marker) -> str:
    """In place of the one that is there."""
    return _PATTERN.sub(str(marker), admin_comment, count=1)


def new_token(now: float) -> str:
    """Tokens start with the time, which keeps the store's index compact and dates a rebuilt record."""
    return (int(now) << 40 | random.getrandbits(40)).to_bytes(9).hex()


def token_time(token: str) -> int:
    return int(token[:8], 16)
