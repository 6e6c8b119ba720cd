"""A rollback that lasts, users who stay forgotten, and agents' reports that expire."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("clusters", sa.Column("model_held", sa.Boolean(), nullable=False, server_default=sa.false()))
    # Only a rollback makes a model current that is not the newest.
    newest = "SELECT max(version) FROM models WHERE models.cluster = clusters.cluster"
    op.execute(f"UPDATE clusters SET model_held = true WHERE model < ({newest})")
    op.add_column("node_reports", sa.Column("expires", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.create_index("node_reports_by_expiry", "node_reports", ["cluster", "expires", "end_time"])
    op.create_table(
        "forgotten_users",
        sa.Column("name_digest", sa.Text(), primary_key=True),
        sa.Column("through", sa.BigInteger(), nullable=False),
    )
