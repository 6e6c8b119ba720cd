"""The models in the store: the versioned ones, and each family's size models.

The server reads them, so nothing here imports pandas.
"""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from feature_store.db.clusters import lock_state, names_with_history, read_state, write_state
from feature_store.db.feature_table import put_summary, sources_of
from feature_store.db.run_table import latest_runs
from feature_store.db.schema import models, runs
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from trainer.features.size_model import size_models_key
from trainer.model.model import FORMAT, Model, StoredModel
from trainer.training.family_sizes import KEPT_RUNS, FamilySizes, FormulasOf
from trainer.training.held_out import TestedModel, held_out_from_bytes
from trainer.training.size_fitting import LEAST_RUNS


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
    """Go back to a version, or to the latest earlier one that was not itself withdrawn, and hold it."""
    current = lock_state(connection, cluster).model
    if version is None:
        earlier = (models.c.cluster == cluster) & (models.c.version < (current or 0)) & ~models.c.withdrawn
        version = connection.scalar(sa.select(sa.func.max(models.c.version)).where(earlier, models.c.format == FORMAT))
    if version is None:
        raise SlurmfitError(f"cluster {cluster} has no earlier model. Run `slurmfit train`, or `slurmfit pause`.")
    load_tested_model(connection, cluster, version)
    for number, withdrawn in ((current or 0, True), (version, False)):
        connection.execute(sa.update(models).where(is_version(cluster, number)).values(withdrawn=withdrawn))
    write_state(connection, cluster, model=version, model_held=True)
    return version


def refresh_size_models(
    store: Store, formulas_of: FormulasOf, rules_version: str, job_ids: Collection[str] | None = None
) -> int:
    """Fits each family whose runs or rules have changed, and returns how many there were.

    With `job_ids`, only the owners of those that gave hints are looked at. The models are stored among the summaries,
    which servers copy.
    """
    with store.transaction() as connection:
        clusters = names_with_history(connection)
    return sum(_refresh_cluster(store, cluster, formulas_of, rules_version, job_ids) for cluster in clusters)


def _refresh_cluster(
    store: Store, cluster: str, formulas_of: FormulasOf, rules_version: str, job_ids: Collection[str] | None
) -> int:
    hinted = (runs.c.cluster == cluster, runs.c.size_hints.is_not(None))
    query = (
        sa.select(runs.c.user, runs.c.family, sa.func.count(), sa.func.max(runs.c.revision))
        .where(*hinted)
        .group_by(runs.c.user, runs.c.family)
        .having(sa.func.count() >= LEAST_RUNS)
    )
    with store.transaction() as connection:
        if job_ids is not None:
            owners = connection.scalars(sa.select(runs.c.user).where(*hinted, runs.c.job_id.in_(job_ids)))
            query = query.where(runs.c.user.in_(set(owners)))
        generation = read_state(connection, cluster).features_generation
        families = connection.execute(query).all()
        stored = sources_of(connection, cluster, [size_models_key(row.family) for row in families])
    fitted = 0
    for user, family, count, revision in families:
        key, source = size_models_key(family), f"{count} {revision} {rules_version}".encode()
        if stored.get(key) == source:
            continue
        with store.transaction() as connection:
            of_family = (runs.c.user == user, runs.c.family == family, runs.c.revision <= revision)
            latest = latest_runs(connection, *hinted, *of_family, limit=KEPT_RUNS)
        # Fitted outside any transaction, so that no writer waits for it.
        sizes = FamilySizes(formulas_of, older_runs=count - len(latest))
        for run in reversed(latest):
            sizes.add(run)
        packed = sizes.packed()
        with store.transaction() as connection:
            # Runs were removed meanwhile, and nothing of them may come back. The next refresh goes on from here.
            if not latest or lock_state(connection, cluster).features_generation != generation:
                break
            put_summary(connection, cluster, key, user, latest[0].end_time, source, packed)
        fitted += 1
    return fitted
