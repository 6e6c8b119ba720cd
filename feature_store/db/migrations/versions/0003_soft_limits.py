"""Whether a decision was a loan, a planned time, or a late size."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("decisions", sa.Column("lent", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("decisions", sa.Column("planned_time_s", sa.BigInteger()))
    op.add_column("decisions", sa.Column("follows", sa.Text()))
