"""The few reads behind `predict`, in plain SQL, since importing SQLAlchemy would take longer than all the rest."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module
from typing import Any
from urllib.parse import quote

from feature_store.features import NO_SUMMARY
from feature_store.records import Run
from feature_store.store_terms import CONNECT_TIMEOUT_S, REVISION, cluster_among, unusable

_POSTGRES = re.compile(r"postgres(?:ql)?(?:\+\w+)?(?=://)")


class Lookups:
    """The reads of one cluster. Table and column names come from the code, never from a caller's input."""

    def __init__(self, connection: Any, placeholder: str, known_name: str | None) -> None:
        self._connection, self._placeholder = connection, placeholder
        names = connection.execute("SELECT cluster FROM clusters WHERE revision > 0 ORDER BY cluster").fetchall()
        self.cluster = cluster_among([name for (name,) in names], known_name)

    def rows(self, table: str, columns: Sequence[str], rest: str = "", *values: object) -> list[tuple[Any, ...]]:
        """`rest` follows the condition on the cluster, with a ? for each value."""
        listed = ", ".join(f'"{column}"' for column in columns)
        query = f"SELECT {listed} FROM {table} WHERE cluster = ? {rest}".replace("?", self._placeholder)
        return list(self._connection.execute(query, (self.cluster, *values)))

    def latest_runs(self, limit: int, conditions: str = "", *values: object) -> list[Run]:
        rest = f"{conditions} ORDER BY end_time DESC, job_id DESC LIMIT ?"
        return [Run(*row) for row in self.rows("runs", Run.__struct_fields__, rest, *values, limit)]

    def summaries(self, keys: Sequence[int]) -> bytes:
        found = dict(self.rows("features", ("key", "summary"), f"AND key IN ({', '.join('?' * len(keys))})", *keys))
        return b"".join(found.get(key, NO_SUMMARY) for key in keys)


@contextmanager
def open_lookups(url: str, known_name: str | None) -> Iterator[Lookups]:
    on_postgres = _POSTGRES.match(url)
    driver = import_module("psycopg" if on_postgres else "sqlite3")

    def connect() -> Any:
        if on_postgres:
            address = "postgresql" + url[on_postgres.end() :]
            return driver.connect(address, connect_timeout=CONNECT_TIMEOUT_S, client_encoding="utf8")
        return driver.connect(f"file:{quote(url.partition(':///')[2])}?mode=rw", uri=True)

    try:
        with closing(_if_current(connect, driver.Error) or _migrated(connect, url)) as connection:
            yield Lookups(connection, "%s" if on_postgres else "?", known_name)
    except driver.Error as error:
        raise unusable("the store", error) from None


def _if_current(connect: Callable[[], Any], failure: type[Exception]) -> Any:
    with suppress(failure), ExitStack() as unless_current:
        connection = unless_current.enter_context(closing(connect()))
        if list(connection.execute("SELECT version_num FROM alembic_version")) == [(REVISION,)]:
            unless_current.pop_all()
            return connection
    return None


def _migrated(connect: Callable[[], Any], url: str) -> Any:
    from feature_store.store import Store

    # This migrates the store, or says what is wrong with it.
    with closing(Store(url)) as store, store.transaction():
        pass
    return connect()
