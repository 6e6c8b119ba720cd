"""The CPU frequency that suits each family, and the one that a decision chose."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("clusters", sa.Column("frequency_plans", sa.Text()))
    for name in ("energy_mode", "energy_reason"):
        op.add_column("decisions", sa.Column(name, sa.Text()))
    op.add_column("decisions", sa.Column("frequency_mhz", sa.Integer()))
    for name in ("expected_saving", "expected_slowdown"):
        op.add_column("decisions", sa.Column(name, sa.Double()))
