"""Pauses for some jobs only, and when each user was last sent a digest."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("clusters", sa.Column("pause_switches", sa.Text()))
    op.create_table(
        "digests",
        sa.Column("cluster", sa.Text(), primary_key=True),
        sa.Column("user", sa.Text(), primary_key=True),
        sa.Column("sent_at", sa.Double(), nullable=False),
    )
