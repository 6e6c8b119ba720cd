"""Each cluster's one adviser in the store."""

import sqlalchemy as sa

from feature_store.db.schema import advisers
from feature_store.db.store import copy_of, upsert
from trainer.advice.models import FORMAT, Adviser


def load_adviser(connection: sa.Connection, cluster: str) -> Adviser | None:
    ours = (advisers.c.cluster == cluster, advisers.c.format == FORMAT)
    row = connection.execute(sa.select(*advisers.c["format", "cpu_trees", "failure_trees"]).where(*ours)).first()
    return Adviser(**row._asdict()) if row else None


def save_adviser(connection: sa.Connection, cluster: str, adviser: Adviser) -> None:
    columns = ("cluster", *adviser.stored)
    upsert(connection, advisers, columns, [(cluster, *adviser.stored.values())], copy_of(columns[1:]))
