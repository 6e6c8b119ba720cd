"""What node agents report, and a run's energy, counters and CPU frequency."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("runs", sa.Column("raw_job_id", sa.BigInteger()))
    op.add_column("runs", sa.Column("peak_from_agent", sa.Boolean(), nullable=False, server_default=sa.false()))
    for name in ("energy_j", "instructions", "cycles"):
        op.add_column("runs", sa.Column(name, sa.Double()))
    op.add_column("runs", sa.Column("frequency_mhz", sa.Integer()))
    has_raw_id = sa.text("raw_job_id IS NOT NULL")
    op.create_index("runs_by_raw_id", "runs", ["raw_job_id"], postgresql_where=has_raw_id, sqlite_where=has_raw_id)
    op.create_table(
        "node_reports",
        sa.Column("cluster", sa.Text(), primary_key=True),
        sa.Column("raw_job_id", sa.BigInteger(), primary_key=True),
        sa.Column("node", sa.Text(), primary_key=True),
        sa.Column("start_time", sa.BigInteger(), primary_key=True),
        sa.Column("end_time", sa.BigInteger(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("report", sa.LargeBinary(), nullable=False),
        sa.Column("job_id", sa.Text()),
        sa.Column("submit_time", sa.BigInteger()),
    )
    op.create_index("node_reports_by_run", "node_reports", ["cluster", "job_id"])
    op.create_index("node_reports_by_end", "node_reports", ["cluster", "end_time"])
