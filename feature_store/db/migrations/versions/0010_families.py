"""Digests of what a job runs. Stored runs move to the families that their names have now."""

import re
from hashlib import blake2b

import sqlalchemy as sa
from alembic import op

from feature_store.features.families import identify

revision = "0010"
down_revision = "0009"

_TAGS = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![a-z])[0-9a-f]{8,}(?![a-z])|\d+|\(.*")


def _former_family(user: str, name: str) -> int:
    plain = re.sub(r"""(?:[^ -~]|["'`?\\])+""", "?", name)[:200]
    stem = re.sub(r"[-_. ]+", "_", _TAGS.sub("", plain)).strip("_")
    return int.from_bytes(blake2b(f"{user}\0{stem}".encode(), digest_size=8).digest()) >> 1


def upgrade() -> None:
    for table, column in (("runs", "program"), ("runs", "script"), ("decisions", "script")):
        op.add_column(table, sa.Column(column, sa.BigInteger(), nullable=False, server_default="0"))
    moves = op.create_table(
        "moves",
        sa.Column("former", sa.BigInteger(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        *(sa.Column(name, sa.BigInteger()) for name in ("family", "program")),
    )
    connection = op.get_bind()
    for some in connection.execute(sa.text('SELECT DISTINCT "user", name, family FROM runs')).partitions(20_000):
        # Any other family came from a comment, which was not stored.
        found = [(name, old, identify(user, name)) for user, name, old in some if old == _former_family(user, name)]
        rows = [{"former": old, "name": name, "family": new.family, "program": new.program} for name, old, new in found]
        op.bulk_insert(moves, rows)
    # A new revision makes the next ingest fold the runs in under their new keys.
    op.execute("UPDATE clusters SET revision = revision + 1")
    latest = "revision = (SELECT revision FROM clusters WHERE clusters.cluster = runs.cluster)"
    for table, columns, more in (("runs", "family, program", f", {latest}"), ("decisions", "family", "")):
        move = f"SELECT {columns} FROM moves WHERE moves.former = {table}.family AND moves.name = {table}.name"
        op.execute(f"UPDATE {table} SET ({columns}) = ({move}){more} WHERE EXISTS ({move})")
    op.drop_table("moves")
