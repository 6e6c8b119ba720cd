"""Whether a run was submitted with --signal or --deadline."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for name in ("uses_signal", "has_deadline"):
        op.add_column("runs", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    either = sa.or_(sa.column("uses_signal", sa.Boolean), sa.column("has_deadline", sa.Boolean))
    op.create_index(
        "runs_with_submit_facts", "runs", ["cluster", "end_time"], postgresql_where=either, sqlite_where=either
    )
