"""Remembers whom `forget` removed, so that accounting, journals and agents cannot bring their jobs back."""

from contextlib import suppress
from hashlib import sha256

import sqlalchemy as sa

from feature_store.db.schema import forgotten_users
from feature_store.db.store import upsert
from feature_store.marker import token_time


def _digest(user: str) -> str:
    return sha256(user.encode(errors="backslashreplace")).hexdigest()


class Forgotten:
    def __init__(self, through_by_digest: dict[str, int]) -> None:
        self._through_by_digest = through_by_digest

    def covers(self, user: str, time: float, token: str | None = None) -> bool:
        """Later jobs are stored, because the user may have come back, or the name have gone to someone else.

        A job in the queue goes on making records, but its token says when it was submitted.
        """
        if not self._through_by_digest or (through := self._through_by_digest.get(_digest(user))) is None:
            return False
        with suppress(ValueError):
            time = min(time, token_time(token or ""))
        return time < through + 1


def lock_forgotten(connection: sa.Connection) -> Forgotten:
    """For a writer. Nobody is added until its transaction ends, so an erasure cannot miss what it writes."""
    # A write takes the lock on both databases, even if it meets no row.
    connection.execute(sa.delete(forgotten_users).where(sa.false()))
    return Forgotten(dict(connection.execute(sa.select(forgotten_users)).all()))


def add_forgotten(connection: sa.Connection, user: str, through: int) -> None:
    """Waits for the writers that are under way."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"LOCK TABLE {forgotten_users.name} IN EXCLUSIVE MODE")
    upsert(
        connection,
        forgotten_users,
        ["name_digest", "through"],
        [(_digest(user), through)],
        update=lambda new: {"through": new.through},
        where=lambda new: new.through > forgotten_users.c.through,
    )
