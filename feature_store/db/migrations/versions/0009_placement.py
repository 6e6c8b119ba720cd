"""On which nodes each run was, and whether backfill started it."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("runs", sa.Column("node_list", sa.Text(), nullable=False, server_default=""))
    op.add_column("runs", sa.Column("backfilled", sa.Boolean(), nullable=False, server_default=sa.false()))
