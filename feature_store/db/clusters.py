"""Each cluster's row in the store: its progress, its current model and its switches."""

from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from feature_store.db import schema
from feature_store.db.store import upsert
from feature_store.errors import SlurmfitError
from feature_store.records import UNNAMED_CLUSTER

_table = schema.clusters


class ClusterState(Struct, frozen=True):
    cluster: str
    revision: int = 0
    features_revision: int = 0
    features_generation: int = 0
    ingested_at: float | None = None
    pulled_through: int | None = None
    swept_at: int | None = None
    model: int | None = None
    paused: bool | None = None
    paused_at: float | None = None
    pause_switches: str | None = None
    frequency_plans: str | None = None
    model_held: bool = False


def read_state(connection: sa.Connection, cluster: str) -> ClusterState:
    columns = [_table.c[name] for name in ClusterState.__struct_fields__]
    row = connection.execute(sa.select(*columns).where(_table.c.cluster == cluster)).first()
    return ClusterState(*row) if row else ClusterState(cluster)


def write_state(connection: sa.Connection, cluster: str, **values: Any) -> ClusterState:
    """Also locks the cluster's row until the transaction ends."""
    upsert(connection, _table, ["cluster"], [(cluster,)])
    connection.execute(sa.update(_table).where(_table.c.cluster == cluster).values(values))
    return read_state(connection, cluster)


def lock_state(connection: sa.Connection, cluster: str) -> ClusterState:
    return write_state(connection, cluster, revision=_table.c.revision)


def next_revision(connection: sa.Connection, cluster: str) -> ClusterState:
    return write_state(connection, cluster, revision=_table.c.revision + 1)


def read_limits(connection: sa.Connection, cluster: str) -> bytes | None:
    limits: bytes | None = connection.scalar(sa.select(_table.c.limits).where(_table.c.cluster == cluster))
    return limits


def names_with_history(connection: sa.Connection) -> list[str]:
    return list(connection.scalars(sa.select(_table.c.cluster).where(_table.c.revision > 0).order_by(_table.c.cluster)))


def _stored_name(names: list[str], known_name: str | None) -> str:
    """The name under which this host's history is stored, given the clusters that have any."""
    if known_name is None and len(names) > 1:
        raise SlurmfitError(f"the store holds clusters {', '.join(names)}. Set `cluster` in the configuration.")
    # History that was read before the cluster's name was known is this cluster's.
    if known_name is None or names == [UNNAMED_CLUSTER]:
        return names[0] if names else UNNAMED_CLUSTER
    return known_name


def local_cluster(connection: sa.Connection, known_name: str | None) -> str:
    """The cluster that this host works for, given the name from the configuration or from Slurm."""
    stored_as = _stored_name(names_with_history(connection), known_name)
    if known_name and known_name != stored_as:
        connection.execute(sa.delete(_table).where(_table.c.cluster == known_name))
        for table in (
            _table,
            schema.runs,
            schema.node_reports,
            schema.features,
            schema.models,
            schema.advisers,
            schema.decisions,
            schema.events,
            schema.digests,
        ):
            connection.execute(sa.update(table).where(table.c.cluster == stored_as).values(cluster=known_name))
    return known_name or stored_as


def claim_guardianship(connection: sa.Connection, cluster: str, guardian: str, now: float, until: float) -> bool:
    """Take or renew the lease that lets one guardian at a time act on a cluster."""
    upsert(connection, _table, ["cluster"], [(cluster,)])
    free = sa.or_(_table.c.guardian.is_(None), _table.c.guardian == guardian, _table.c.guardian_until < now)
    claim = sa.update(_table).where(_table.c.cluster == cluster, free).values(guardian=guardian, guardian_until=until)
    return connection.execute(claim).rowcount == 1
