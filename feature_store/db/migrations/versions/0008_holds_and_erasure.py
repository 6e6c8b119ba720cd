"""A rollback that lasts, users who stay forgotten, agents' reports that expire, and peaks that can be corrected."""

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
    # Of two copies of a run, the higher and trusted peak stays. On several nodes those were sometimes wrong, so they
    # drop to the lowest rank of a peak, which lets the next copy that is ingested correct them.
    peak_and_trust, lowest_peak = (2**45 - 1) << 12 | 1 << 58, 1 << 12
    op.execute(
        f"UPDATE runs SET detail = detail - (detail & {peak_and_trust}) + {lowest_peak} "
        "WHERE nodes > 1 AND peak_memory_mib IS NOT NULL AND NOT peak_from_agent"
    )
    op.create_table(
        "forgotten_users",
        sa.Column("name_digest", sa.Text(), primary_key=True),
        sa.Column("through", sa.BigInteger(), nullable=False),
    )
