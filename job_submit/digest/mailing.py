"""One round of digests: who is due one, and sending each at most once."""

from collections.abc import Callable, Iterator, Sequence
from email.message import EmailMessage
from pathlib import Path

import sqlalchemy as sa
from msgspec import Struct

from feature_store.db.digests import last_sent, replace_sent_at, use_by_family
from feature_store.db.schema import runs
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from feature_store.slurm.limits import SiteLimits
from feature_store.units import format_time
from job_submit.config.loading import Config
from job_submit.config.rules import matcher
from job_submit.digest.composing import Composer, NoAddress
from job_submit.digest.contents import by_user, contents_of, unused_gib_hours
from job_submit.digest.sending import send
from job_submit.state.directory import read_published


class Due(Struct, frozen=True, kw_only=True):
    user: str
    last_sent_at: float
    mail: EmailMessage


class Mailing:
    def __init__(self, config: Config, store: Store, cluster: str, now: float) -> None:
        self._settings, self._store, self._cluster, self._now = config.settings.digest, store, cluster, now
        self._directory = config.path.parent if config.path else Path.cwd()
        self._composer = Composer(self._settings, self._directory)
        self._limits = read_published(config.state.limits, SiteLimits)
        self._node_mib = self._limits.commonest_node_mib if self._limits else None

    def due(self, users: Sequence[str], warn: Callable[[str], None]) -> list[Due]:
        """All are composed before any is sent, so that a faulty template sends none."""
        with self._store.transaction() as connection:
            return list(self._due(connection, users, warn))

    def _due(self, connection: sa.Connection, users: Sequence[str], warn: Callable[[str], None]) -> Iterator[Due]:
        sent_at = last_sent(connection, self._cluster)
        only = [runs.c.user.in_(users)] if users else []
        families = dict(by_user(use_by_family(connection, self._cluster, self._settings.period, self._limits, *only)))
        for user in dict.fromkeys(users or families):
            last_sent_at = sent_at.get(user, 0)
            if why_not := self._why_not(user, last_sent_at, unused_gib_hours(families.get(user, ()))):
                if users:
                    warn(f"no mail for {user}: {why_not}")
                continue
            contents = contents_of(connection, self._cluster, families[user], self._node_mib)
            try:
                yield Due(user=user, last_sent_at=last_sent_at, mail=self._composer.mail_to(user, contents))
            except NoAddress as error:
                warn(f"no mail for {user}: {error}")

    def _why_not(self, user: str, last_sent_at: float, unused: float) -> str | None:
        settings = self._settings
        if matcher("user", settings.opt_out)(user):
            return "they are in `digest.opt_out`"
        if self._now - last_sent_at < settings.interval:
            return f"the last was sent at {format_time(last_sent_at)[:19]}, within `digest.interval`"
        if unused <= settings.min_gib_hours:
            return f"their jobs left {unused:,.0f} GiB-hours unused, which is within `digest.min_gib_hours`"
        return None

    def deliver(self, due: Due) -> bool:
        """False if another controller has sent it. It is recorded first, so a crash cannot send it twice."""
        with self._store.transaction() as connection:
            if not replace_sent_at(connection, self._cluster, due.user, due.last_sent_at, self._now):
                return False
        try:
            send(due.mail, self._composer.sender, self._settings, self._directory)
        except (SlurmfitError, OSError):
            with self._store.transaction() as connection:
                replace_sent_at(connection, self._cluster, due.user, self._now, due.last_sent_at)
            raise
        return True
