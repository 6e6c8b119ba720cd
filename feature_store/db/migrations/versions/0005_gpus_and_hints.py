"""A run's GPUs and their use, and features for the size hints of the runs that are already stored."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("runs", sa.Column("gpus", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("runs", sa.Column("gpu_utilisation", sa.Double()))
    op.add_column("runs", sa.Column("gpu_memory_mib", sa.Double()))
    # The next ingest takes these runs for new. Folding a run in twice changes none of its other groups.
    op.execute(
        "UPDATE clusters SET revision = revision + 1 WHERE cluster IN (SELECT cluster FROM runs WHERE size_hints > '')"
    )
    op.execute(
        "UPDATE runs SET revision = (SELECT revision FROM clusters WHERE clusters.cluster = runs.cluster) "
        "WHERE size_hints > ''"
    )
