"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "advisers",
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("format", sa.Integer(), nullable=False),
        sa.Column("cpu_trees", sa.Text(), nullable=False),
        sa.Column("failure_trees", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("cluster"),
    )
    op.create_table(
        "clusters",
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("revision", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("features_revision", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("features_generation", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("ingested_at", sa.Double(), nullable=True),
        sa.Column("pulled_through", sa.BigInteger(), nullable=True),
        sa.Column("swept_at", sa.BigInteger(), nullable=True),
        sa.Column("model", sa.Integer(), nullable=True),
        sa.Column("limits", sa.LargeBinary(), nullable=True),
        sa.Column("paused", sa.Boolean(), nullable=True),
        sa.Column("paused_at", sa.Double(), nullable=True),
        sa.Column("guardian", sa.Text(), nullable=True),
        sa.Column("guardian_until", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("cluster"),
    )
    op.create_table(
        "decisions",
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("partition", sa.Text(), nullable=False),
        sa.Column("qos", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("family", sa.BigInteger(), nullable=False),
        sa.Column("tasks", sa.Integer(), nullable=False),
        sa.Column("mode", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("memory_reason", sa.Text(), nullable=False),
        sa.Column("time_reason", sa.Text(), nullable=False),
        sa.Column("requested_memory_mib", sa.BigInteger(), nullable=True),
        sa.Column("memory_mib", sa.BigInteger(), nullable=True),
        sa.Column("requested_time_limit_s", sa.BigInteger(), nullable=True),
        sa.Column("time_limit_s", sa.BigInteger(), nullable=True),
        sa.Column("marker", sa.Text(), nullable=False),
        sa.Column("rules", sa.Text(), nullable=False),
        sa.Column("model", sa.Integer(), nullable=True),
        sa.Column("policy", sa.Text(), nullable=True),
        sa.Column("size_hints", sa.Text(), nullable=True),
        sa.Column("evidence", sa.LargeBinary(), nullable=True),
        sa.Column("job_id", sa.Text(), nullable=True),
        sa.Column("outcome", sa.Text(), nullable=True),
        sa.Column("outcome_time", sa.BigInteger(), nullable=True),
        sa.PrimaryKeyConstraint("token"),
    )
    op.create_index("decisions_by_job", "decisions", ["job_id"])
    op.create_index("decisions_by_time", "decisions", ["time"])
    op.create_index("decisions_by_user", "decisions", ["user", "time"])
    op.create_table(
        "events",
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("family", sa.BigInteger(), nullable=False),
        sa.Column("core_seconds", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("token", "job_id", "kind", "detail"),
    )
    op.create_index("events_by_time", "events", ["cluster", "time"])
    op.create_table(
        "features",
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("key", sa.BigInteger(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("last_end_time", sa.BigInteger(), nullable=False),
        sa.Column("recent_runs", sa.LargeBinary(), nullable=False),
        sa.Column("summary", sa.LargeBinary(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("cluster", "key"),
    )
    op.create_index("features_by_revision", "features", ["cluster", "revision"])
    op.create_table(
        "models",
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("format", sa.Integer(), nullable=False),
        sa.Column("trained_through", sa.BigInteger(), nullable=False),
        sa.Column("runs", sa.BigInteger(), nullable=False),
        sa.Column("score", sa.Double(), nullable=False),
        sa.Column("withdrawn", sa.Boolean(), nullable=False),
        sa.Column("memory_trees", sa.Text(), nullable=True),
        sa.Column("time_trees", sa.Text(), nullable=True),
        sa.Column("memory_weights", sa.LargeBinary(), nullable=True),
        sa.Column("time_weights", sa.LargeBinary(), nullable=True),
        sa.Column("trials", sa.LargeBinary(), nullable=True),
        sa.Column("checked_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("cluster", "version"),
    )
    op.create_table(
        "policies",
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("loaded_at", sa.Double(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("settings", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("cluster", "loaded_at"),
    )
    op.create_table(
        "runs",
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("submit_time", sa.BigInteger(), nullable=False),
        sa.Column("start_time", sa.BigInteger(), nullable=False),
        sa.Column("end_time", sa.BigInteger(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("partition", sa.Text(), nullable=False),
        sa.Column("qos", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("family", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("nodes", sa.Integer(), nullable=False),
        sa.Column("cpus", sa.Integer(), nullable=False),
        sa.Column("requested_cpus", sa.Integer(), nullable=False),
        sa.Column("requested_memory_mib", sa.Double(), nullable=True),
        sa.Column("time_limit_s", sa.BigInteger(), nullable=True),
        sa.Column("applied_memory_mib", sa.Double(), nullable=True),
        sa.Column("applied_time_limit_s", sa.BigInteger(), nullable=True),
        sa.Column("peak_memory_mib", sa.Double(), nullable=True),
        sa.Column("peak_trusted", sa.Boolean(), nullable=False),
        sa.Column("elapsed_s", sa.BigInteger(), nullable=False),
        sa.Column("cpu_time_s", sa.BigInteger(), nullable=True),
        sa.Column("killed_at_mib", sa.Double(), nullable=True),
        sa.Column("timed_out", sa.Boolean(), nullable=False),
        sa.Column("token", sa.Text(), nullable=True),
        sa.Column("size_hints", sa.Text(), nullable=True),
        sa.Column("detail", sa.BigInteger(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("corrected", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("cluster", "job_id", "submit_time"),
    )
    op.create_index("runs_by_end", "runs", ["cluster", "end_time"])
    op.create_index("runs_by_revision", "runs", ["cluster", "revision"])
    op.create_index(
        "runs_by_token",
        "runs",
        ["token"],
        postgresql_where=sa.text("token IS NOT NULL"),
        sqlite_where=sa.text("token IS NOT NULL"),
    )
    op.create_index("runs_by_user", "runs", ["user", "end_time"])
