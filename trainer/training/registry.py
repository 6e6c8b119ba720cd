"""The versioned models in the store, and training from the store's runs."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from msgspec.structs import asdict, replace

from feature_store.db.clusters import read_state, write_state
from feature_store.db.run_table import read_runs
from feature_store.db.schema import advisers, models, runs
from feature_store.db.store import Store, copy_of, upsert
from feature_store.errors import SlurmfitError
from trainer.advice.features import feature_table, situations
from trainer.advice.models import FORMAT as ADVISER_FORMAT
from trainer.advice.models import Adviser, fit_adviser
from trainer.model.model import Model, StoredModel
from trainer.training.held_out import held_out_from_bytes, held_out_to_bytes
from trainer.training.selection import Selection, TestedModel, is_due, train
from trainer.training.timeline import MAX_EXAMPLES, examples_of

# Runs before the examples are read too, to give the examples their features.
HISTORY_RUNS = 300_000
# Older versions keep their trees, for explain, but lose their bulky held-out forecasts and so cannot be rolled back to.
VERSIONS_WITH_HELD_OUT = 20


def _version(cluster: str, version: int) -> sa.ColumnElement[bool]:
    return (models.c.cluster == cluster) & (models.c.version == version)


def load_model(connection: sa.Connection, cluster: str, version: int) -> Model:
    columns = [models.c[name] for name in StoredModel.__struct_fields__]
    row = connection.execute(sa.select(*columns).where(_version(cluster, version))).first()
    if row is None:
        raise SlurmfitError(f"cluster {cluster} has no model {version}. See `slurmfit model list`.")
    return Model(StoredModel(**row._asdict()))


def load_tested_model(connection: sa.Connection, cluster: str, version: int) -> TestedModel:
    model = load_model(connection, cluster, version)
    held_out = connection.scalar(sa.select(models.c.held_out).where(_version(cluster, version)))
    return TestedModel(model=model, held_out=held_out_from_bytes(held_out or b""))


def load_adviser(connection: sa.Connection, cluster: str) -> Adviser | None:
    ours = (advisers.c.cluster == cluster, advisers.c.format <= ADVISER_FORMAT)
    row = connection.execute(sa.select(*advisers.c["format", "cpu_trees", "failure_trees"]).where(*ours)).first()
    return Adviser(**row._asdict()) if row else None


def checked_at(connection: sa.Connection, cluster: str, version: int) -> float | None:
    """When the model's held-out forecasts were last brought up to date."""
    time: float | None = connection.scalar(sa.select(models.c.checked_at).where(_version(cluster, version)))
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
        connection.execute(sa.update(models).where(_version(cluster, number)).values(withdrawn=withdrawn))
    write_state(connection, cluster, model=version)
    return version


def train_cluster(store: Store, cluster: str, now: float, only_if_due: bool = False) -> Selection | None:
    ours = runs.c.cluster == cluster
    with store.transaction() as connection:
        total = connection.scalar(sa.select(sa.func.count()).where(ours)) or 0
        current = _current(connection, cluster)
        if only_if_due and current:
            tried_through = int(current.held_out["known_at"].max(initial=0))
            newer = connection.scalar(sa.select(sa.func.count()).where(ours, runs.c.end_time > tried_through)) or 0
            if not is_due(total, total - newer):
                return None
        ends = sa.select(runs.c.end_time).where(ours).order_by(runs.c.end_time.desc()).limit(1)
        history_from, examples_from = (connection.scalar(ends.offset(n)) or 0 for n in (HISTORY_RUNS, MAX_EXAMPLES))
        history = list(read_runs(connection, ours, runs.c.end_time >= history_from))
    selection = train(examples_of(history, examples_from), current, total)
    advised = [run for run in history if run.end_time >= examples_from]
    adviser = fit_adviser(advised, feature_table(situations(history, examples_from)))
    with store.transaction() as connection:
        columns = ("cluster", *adviser.stored)
        upsert(connection, advisers, columns, [(cluster, *adviser.stored.values())], copy_of(columns[1:]))
        return _publish(connection, cluster, selection, now)


def _current(connection: sa.Connection, cluster: str) -> TestedModel | None:
    version = read_state(connection, cluster).model
    try:
        return load_tested_model(connection, cluster, version) if version else None
    except SlurmfitError:
        # Training is the way out of a damaged model.
        return None


def _publish(connection: sa.Connection, cluster: str, selection: Selection, now: float) -> Selection:
    model, held_out = selection.chosen
    checked = {"held_out": held_out_to_bytes(held_out), "checked_at": now}
    if not selection.published:
        connection.execute(sa.update(models).where(_version(cluster, model.stored.version)).values(checked))
        return selection
    # Locks the cluster's row, so that two trainings take different numbers.
    write_state(connection, cluster, model=None)
    version = (connection.scalar(sa.select(sa.func.max(models.c.version)).where(models.c.cluster == cluster)) or 0) + 1
    model.stored = replace(model.stored, version=version)
    values = {"cluster": cluster, "created_at": int(now), "score": selection.score, "withdrawn": False}
    connection.execute(sa.insert(models).values(asdict(model.stored) | values | checked))
    old = (models.c.cluster == cluster) & (models.c.version <= version - VERSIONS_WITH_HELD_OUT)
    connection.execute(sa.update(models).where(old, models.c.held_out.is_not(None)).values(held_out=None))
    write_state(connection, cluster, model=version)
    return selection
