"""Runs that got their agents' figures late."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("runs", sa.Column("first_revision", sa.BigInteger()))
