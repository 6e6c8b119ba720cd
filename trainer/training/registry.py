"""The versioned models in the store. The server reads them, so nothing here imports pandas."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from feature_store.db.clusters import read_state, write_state
from feature_store.db.schema import models
from feature_store.errors import SlurmfitError
from trainer.model.model import Model, StoredModel
from trainer.training.held_out import TestedModel, held_out_from_bytes


def is_version(cluster: str, version: int) -> sa.ColumnElement[bool]:
    return (models.c.cluster == cluster) & (models.c.version == version)


def load_model(connection: sa.Connection, cluster: str, version: int) -> Model:
    columns = [models.c[name] for name in StoredModel.__struct_fields__]
    row = connection.execute(sa.select(*columns).where(is_version(cluster, version))).first()
    if row is None:
        raise SlurmfitError(f"cluster {cluster} has no model {version}. See `slurmfit model list`.")
    return Model(StoredModel(**row._asdict()))


def load_tested_model(connection: sa.Connection, cluster: str, version: int) -> TestedModel:
    model = load_model(connection, cluster, version)
    held_out = connection.scalar(sa.select(models.c.held_out).where(is_version(cluster, version)))
    return TestedModel(model=model, held_out=held_out_from_bytes(held_out or b""))


def checked_at(connection: sa.Connection, cluster: str, version: int) -> float | None:
    """When the model's held-out forecasts were last brought up to date."""
    time: float | None = connection.scalar(sa.select(models.c.checked_at).where(is_version(cluster, version)))
    return time


def list_models(connection: sa.Connection, cluster: str | None) -> Sequence[sa.Row[Any]]:
    columns = models.c["cluster", "version", "created_at", "trained_through", "runs", "score", "withdrawn"]
    query = sa.select(*columns).order_by(models.c.cluster, models.c.version)
    return connection.execute(query.where(models.c.cluster == cluster) if cluster else query).all()


def roll_back(connection: sa.Connection, cluster: str, version: int | None) -> int:
    """Go back to a version, or to the latest earlier one that was not itself withdrawn."""
    current = read_state(connection, cluster).model
    if version is None:
        earlier = (models.c.cluster == cluster) & (models.c.version < (current or 0)) & ~models.c.withdrawn
        version = connection.scalar(sa.select(sa.func.max(models.c.version)).where(earlier))
    if version is None:
        raise SlurmfitError(f"cluster {cluster} has no earlier model. Run `slurmfit train`, or `slurmfit pause`.")
    load_tested_model(connection, cluster, version)
    for number, withdrawn in ((current or 0, True), (version, False)):
        connection.execute(sa.update(models).where(is_version(cluster, number)).values(withdrawn=withdrawn))
    write_state(connection, cluster, model=version)
    return version
