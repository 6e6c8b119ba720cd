"""The mark that the hook appends to a job's AdminComment.

    slurmfit:TOKEN:FAMILY[:m8192n-300][:t120-5]

`m` gives the owner's memory request in MiB, its form (n per node, c per CPU) and what was applied. `t` gives
the same for time, in minutes. That is enough to undo a change from the queue alone.
"""

import random
import re

from msgspec import Struct

_PATTERN = re.compile(
    r"slurmfit:([0-9a-f]{18}):([0-7][0-9a-f]{15})(?::m(\d{1,10})([nc])-([1-9]\d{0,9}))?(?::t(\d{1,7})-([1-9]\d{0,6}))?",
    re.ASCII,
)


class Change(Struct, frozen=True, gc=False):
    requested: int
    applied: int


class Marker(Struct, frozen=True, gc=False):
    token: str
    family: int
    memory_mib: Change | None = None
    per_cpu: bool = False
    minutes: Change | None = None

    def __str__(self) -> str:
        text = f"slurmfit:{self.token}:{self.family.to_bytes(8).hex()}"
        if self.memory_mib:
            text += f":m{self.memory_mib.requested}{'c' if self.per_cpu else 'n'}-{self.memory_mib.applied}"
        if self.minutes:
            text += f":t{self.minutes.requested}-{self.minutes.applied}"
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
    token, family, asked_mib, form, given_mib, asked_minutes, given_minutes = match.groups()
    return Marker(
        token,
        int(family, 16),
        Change(int(asked_mib), int(given_mib)) if form else None,
        form == "c",
        Change(int(asked_minutes), int(given_minutes)) if asked_minutes else None,
    )


def new_token(now: float) -> str:
    """Tokens start with the time, which keeps the store's index compact and dates a rebuilt record."""
    return (int(now) << 40 | random.getrandbits(40)).to_bytes(9).hex()


def token_time(token: str) -> int:
    return int(token[:8], 16)
