"""Opens the store, on Postgres or SQLite, and brings its schema up to date."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from feature_store.errors import SlurmfitError

# The latest of migrations/versions.
REVISION = "0011"
CONNECT_TIMEOUT_S = 5
SQLITE_BUSY_TIMEOUT_S = 120
COPY_FROM_ROWS = 500
_VALUES_IN_QUERY = 10_000
_MIGRATION_LOCK = 0x736C666974


class StoreError(SlurmfitError):
    pass


def unusable(store: str, error: BaseException) -> StoreError:
    cause = str(error).strip().splitlines()[0]
    return StoreError(
        f"cannot use {store}: {cause}. Check that it is running and open to this user, and the `database` setting."
    )


class DataRefused(StoreError):
    """The store works, but will not take one of the values."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the store refused a value: {cause}. Check the command's arguments.")
        self.cause = cause


class Store:
    def __init__(self, url: str, set_aside: Path | None = None) -> None:
        """`set_aside` is the file for runs that the store refuses. Erasure covers it too."""
        self.set_aside = set_aside
        self._engine = _create_engine(url).execution_options(set_aside=set_aside)
        self._migrated = False

    @property
    def address(self) -> str:
        return self._engine.url.render_as_string(hide_password=True)

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        try:
            if not self._migrated:
                self._migrate()
            with self._engine.begin() as connection:
                yield connection
        except (sa.exc.DBAPIError, self._engine.dialect.loaded_dbapi.Error) as error:
            cause = getattr(error, "orig", error)
            if self._migrated and isinstance(cause, self._engine.dialect.loaded_dbapi.DataError):
                raise DataRefused(str(cause).partition("\n")[0]) from None
            raise unusable(f"the store at {self.address}", cause) from None

    def close(self) -> None:
        self._engine.dispose()

    def _migrate(self) -> None:
        with self._engine.begin() as connection:
            if _stored_revision(connection) != REVISION:
                _upgrade(connection)
        self._migrated = True


def set_aside_file(connection: sa.Connection) -> Path | None:
    path: Path | None = connection.get_execution_options().get("set_aside")
    return path


def _create_engine(text: str) -> sa.Engine:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.make_url("unknown://")
    if url.get_backend_name() in ("postgresql", "postgres"):
        # Without the last three, a server that vanishes would hold a client for as long as TCP allows.
        options = {"connect_timeout": CONNECT_TIMEOUT_S, "keepalives_idle": 30, "tcp_user_timeout": 60_000}
        return sa.create_engine(
            url.set(drivername="postgresql+psycopg"),
            pool_pre_ping=True,
            # Behind pgbouncer, the next transaction may be on a connection that lacks a prepared statement.
            connect_args={**options, "client_encoding": "utf8", "prepare_threshold": None},
        )
    if url.get_backend_name() != "sqlite":
        raise StoreError("`database` is not a Postgres or SQLite address. Write it like postgresql+psycopg:///slurmfit")
    return sa.create_engine(url, connect_args={"timeout": SQLITE_BUSY_TIMEOUT_S})


def _stored_revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    if revision and revision > REVISION:
        raise StoreError(f"the store has schema {revision}, from a newer slurmfit. Upgrade slurmfit on this host.")
    return revision


def _upgrade(connection: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config

    # Several daemons may start at once, so one migrates while the others wait.
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(config, "head")


def upsert(
    connection: sa.Connection,
    table: sa.Table,
    columns: Sequence[str],
    rows: Sequence[tuple[Any, ...]],
    update: Callable[[Any], dict[str, Any]] | None = None,
    where: Callable[[Any], sa.ColumnElement[bool]] | None = None,
) -> int:
    """Insert rows with distinct keys. `update` and `where` get the row that met an existing one.

    Returns how many rows were inserted or updated.
    """
    if not rows:
        return 0
    # Only the dialect in use is imported, which keeps commands quick to start.
    insert = import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)
    by_copy = connection.dialect.name == "postgresql" and len(rows) >= COPY_FROM_ROWS
    if by_copy:
        insert = insert.from_select(columns, sa.select(_staged(connection, table, columns, rows)))
    if update:
        insert = insert.on_conflict_do_update(
            index_elements=table.primary_key, set_=update(insert.excluded), where=where and where(insert.excluded)
        )
    else:
        insert = insert.on_conflict_do_nothing()
    parameters = None if by_copy else [dict(zip(columns, row, strict=True)) for row in rows]
    return connection.execute(insert, parameters, execution_options={"preserve_rowcount": True}).rowcount


def _staged(
    connection: sa.Connection, table: sa.Table, columns: Sequence[str], rows: Sequence[tuple[Any, ...]]
) -> sa.TableClause:
    name, listed = f"staged_{table.name}", _listed(columns)
    connection.exec_driver_sql(f"DROP TABLE IF EXISTS pg_temp.{name}")
    connection.exec_driver_sql(f"CREATE TEMP TABLE {name} ON COMMIT DROP AS SELECT {listed} FROM {table.name} LIMIT 0")
    _copy(connection, name, table, columns, rows)
    return sa.table(name, *map(sa.column, columns))


def insert_new(
    connection: sa.Connection, table: sa.Table, columns: Sequence[str], rows: Sequence[tuple[Any, ...]]
) -> int:
    """A faster `upsert`, for a caller whose lock ensures that none of the keys exists."""
    if rows and connection.dialect.name == "postgresql":
        _copy(connection, table.name, table, columns, rows)
    elif rows:
        places = ", ".join("?" * len(columns))
        connection.exec_driver_sql(f"INSERT INTO {table.name} ({_listed(columns)}) VALUES ({places})", list(rows))
    return len(rows)


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(f'"{column}"' for column in columns)


def _copy(
    connection: sa.Connection, name: str, table: sa.Table, columns: Sequence[str], rows: Sequence[tuple[Any, ...]]
) -> None:
    driver: Any = connection.connection.driver_connection
    with driver.cursor().copy(f"COPY {name} ({_listed(columns)}) FROM STDIN (FORMAT BINARY)") as copy:
        copy.set_types([table.c[column].type.compile(connection.dialect).lower() for column in columns])
        for row in rows:
            copy.write_row(row)


def rows_among(connection: sa.Connection, query: Any, column: sa.Column[Any], values: list[Any]) -> Iterator[Any]:
    """The query's rows in which the column has one of very many values."""
    for start in range(0, len(values), _VALUES_IN_QUERY):
        some = values[start : start + _VALUES_IN_QUERY]
        # One array is far cheaper for psycopg than a parameter for each value.
        if connection.dialect.name == "postgresql":
            yield from connection.execute(query.where(column == sa.any_(sa.literal(some, sa.ARRAY(column.type)))))
        else:
            yield from connection.execute(query.where(column.in_(some)))


def copy_of(columns: Sequence[str]) -> Callable[[Any], dict[str, Any]]:
    """An `update` for `upsert` that takes these columns from the new row."""
    return lambda new: {column: new[column] for column in columns}
