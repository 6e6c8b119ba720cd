"""The store's tables. Times are seconds since 1970, because SQLite drops time zones."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
)

metadata = MetaData()

clusters = Table(
    "clusters",
    metadata,
    Column("cluster", Text, primary_key=True),
    # Rises with each batch of runs. Writers lock this row, so revisions become visible in order.
    Column("revision", BigInteger, nullable=False, server_default="0"),
    Column("features_revision", BigInteger, nullable=False, server_default="0"),
    # Rises when features are deleted, which tells servers to copy them afresh.
    Column("features_generation", BigInteger, nullable=False, server_default="0"),
    Column("ingested_at", Double),
    Column("pulled_through", BigInteger),
    Column("swept_at", BigInteger),
    Column("model", Integer),
    Column("limits", LargeBinary),
    Column("paused", Boolean),
    Column("paused_at", Double),
    Column("guardian", Text),
    Column("guardian_until", Double),
    # As JSON, the pauses of some jobs only.
    Column("pause_switches", Text),
    # As JSON, the families that a lower CPU frequency suits.
    Column("frequency_plans", Text),
    # An admin went back to this model, so scheduled training leaves it.
    Column("model_held", Boolean, nullable=False, server_default=false()),
)

runs = Table(
    "runs",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("job_id", Text, primary_key=True),
    Column("submit_time", BigInteger, primary_key=True),
    Column("start_time", BigInteger, nullable=False),
    Column("end_time", BigInteger, nullable=False),
    Column("user", Text, nullable=False),
    Column("account", Text, nullable=False),
    Column("partition", Text, nullable=False),
    Column("qos", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("family", BigInteger, nullable=False),
    Column("state", Text, nullable=False),
    Column("nodes", Integer, nullable=False),
    Column("cpus", Integer, nullable=False),
    Column("requested_cpus", Integer, nullable=False),
    Column("requested_memory_mib", Double),
    Column("time_limit_s", BigInteger),
    Column("applied_memory_mib", Double),
    Column("applied_time_limit_s", BigInteger),
    Column("peak_memory_mib", Double),
    Column("peak_trusted", Boolean, nullable=False),
    Column("elapsed_s", BigInteger, nullable=False),
    Column("cpu_time_s", BigInteger),
    Column("killed_at_mib", Double),
    Column("timed_out", Boolean, nullable=False),
    Column("token", Text),
    Column("size_hints", Text),
    # Of two copies of a run, the one with more detail stays, whichever came first.
    Column("detail", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("corrected", Boolean, nullable=False),
    Column("uses_signal", Boolean, nullable=False, server_default=false()),
    Column("has_deadline", Boolean, nullable=False, server_default=false()),
    Column("gpus", Integer, nullable=False, server_default="0"),
    Column("gpu_utilisation", Double),
    Column("gpu_memory_mib", Double),
    Column("raw_job_id", BigInteger),
    Column("peak_from_agent", Boolean, nullable=False, server_default=false()),
    Column("energy_j", Double),
    Column("instructions", Double),
    Column("cycles", Double),
    Column("frequency_mhz", Integer),
    Column("node_list", Text, nullable=False, server_default=""),
    Column("backfilled", Boolean, nullable=False, server_default=false()),
    Column("program", BigInteger, nullable=False, server_default="0"),
    Column("script", BigInteger, nullable=False, server_default="0"),
    # Only if its agents' figures have since given it a later revision.
    Column("first_revision", BigInteger),
    Index("runs_by_revision", "cluster", "revision"),
    Index("runs_by_end", "cluster", "end_time"),
    Index("runs_by_user", "user", "end_time"),
    Index("runs_by_token", "token", postgresql_where=text("token IS NOT NULL"), sqlite_where=text("token IS NOT NULL")),
)
# SQLite uses the index only for a query that spells the condition in the same way.
HAS_SUBMIT_FACTS = runs.c.uses_signal | runs.c.has_deadline
Index(
    "runs_with_submit_facts",
    runs.c.cluster,
    runs.c.end_time,
    postgresql_where=HAS_SUBMIT_FACTS,
    sqlite_where=HAS_SUBMIT_FACTS,
)

_HAS_RAW_ID = runs.c.raw_job_id.is_not(None)
Index("runs_by_raw_id", runs.c.raw_job_id, postgresql_where=_HAS_RAW_ID, sqlite_where=_HAS_RAW_ID)

node_reports = Table(
    "node_reports",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("raw_job_id", BigInteger, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("start_time", BigInteger, primary_key=True),
    Column("end_time", BigInteger, nullable=False),
    Column("user", Text, nullable=False),
    Column("report", LargeBinary, nullable=False),
    # Of its run, once accounting has that.
    Column("job_id", Text),
    Column("submit_time", BigInteger),
    # False for those that were stored before reports had a retention of their own.
    Column("expires", Boolean, nullable=False, server_default=false()),
    Index("node_reports_by_expiry", "cluster", "expires", "end_time"),
    Index("node_reports_by_run", "cluster", "job_id"),
    Index("node_reports_by_end", "cluster", "end_time"),
)

features = Table(
    "features",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("key", BigInteger, primary_key=True),
    Column("user", Text, nullable=False),
    Column("last_end_time", BigInteger, nullable=False),
    Column("recent_runs", LargeBinary, nullable=False),
    Column("summary", LargeBinary, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Index("features_by_revision", "cluster", "revision"),
)

models = Table(
    "models",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("created_at", BigInteger, nullable=False),
    Column("format", Integer, nullable=False),
    Column("trained_through", BigInteger, nullable=False),
    Column("runs", BigInteger, nullable=False),
    Column("score", Double, nullable=False),
    Column("withdrawn", Boolean, nullable=False),
    Column("memory_trees", Text),
    Column("time_trees", Text),
    Column("memory_weights", LargeBinary),
    Column("time_weights", LargeBinary),
    Column("trials", LargeBinary, key="held_out"),
    Column("checked_at", Double, nullable=False),
)

advisers = Table(
    "advisers",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("format", Integer, nullable=False),
    Column("cpu_trees", Text, nullable=False),
    Column("failure_trees", Text, nullable=False),
)

decisions = Table(
    "decisions",
    metadata,
    Column("token", Text, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("time", Double, nullable=False),
    Column("user", Text, nullable=False),
    Column("account", Text, nullable=False),
    Column("partition", Text, nullable=False),
    Column("qos", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("family", BigInteger, nullable=False),
    Column("tasks", Integer, nullable=False),
    Column("mode", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("memory_reason", Text, nullable=False),
    Column("time_reason", Text, nullable=False),
    Column("requested_memory_mib", BigInteger),
    Column("memory_mib", BigInteger),
    Column("requested_time_limit_s", BigInteger),
    Column("time_limit_s", BigInteger),
    Column("marker", Text, nullable=False),
    Column("rules", Text, nullable=False),
    Column("model", Integer),
    Column("policy", Text),
    Column("size_hints", Text),
    Column("evidence", LargeBinary),
    # Learnt later, from the queue and from accounting.
    Column("job_id", Text),
    Column("outcome", Text),
    Column("outcome_time", BigInteger),
    Column("lent", Boolean, nullable=False, server_default=false()),
    Column("planned_time_s", BigInteger),
    Column("follows", Text),
    Column("energy_mode", Text),
    Column("energy_reason", Text),
    Column("frequency_mhz", Integer),
    Column("expected_saving", Double),
    Column("expected_slowdown", Double),
    Column("script", BigInteger, nullable=False, server_default="0"),
    Index("decisions_by_job", "job_id"),
    Index("decisions_by_user", "user", "time"),
    Index("decisions_by_time", "time"),
)

events = Table(
    "events",
    metadata,
    Column("token", Text, primary_key=True),
    Column("job_id", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("detail", Text, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("time", Double, nullable=False),
    Column("user", Text, nullable=False),
    Column("family", BigInteger, nullable=False),
    Column("core_seconds", BigInteger, nullable=False),
    Index("events_by_time", "cluster", "time"),
)

digests = Table(
    "digests",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("user", Text, primary_key=True),
    Column("sent_at", Double, nullable=False),
)

forgotten_users = Table(
    "forgotten_users",
    metadata,
    Column("name_digest", Text, primary_key=True),
    # Nothing is stored of the user's jobs that were submitted up to this time.
    Column("through", BigInteger, nullable=False),
)

policies = Table(
    "policies",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("loaded_at", Double, primary_key=True),
    Column("version", Text, nullable=False),
    Column("settings", Text, nullable=False),
)
