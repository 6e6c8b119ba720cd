"""Trains on the store's runs, and publishes the result there."""

import sqlalchemy as sa
from msgspec.structs import asdict, replace

from feature_store.db.clusters import lock_state, read_state, write_state
from feature_store.db.run_table import read_runs
from feature_store.db.schema import models, runs
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from trainer.advice.features import feature_table
from trainer.advice.models import fit_adviser
from trainer.advice.storage import save_adviser
from trainer.training.examples import examples_of
from trainer.training.family_sizes import FormulasOf, no_formulas
from trainer.training.held_out import TestedModel, held_out_to_bytes
from trainer.training.registry import is_version, load_tested_model
from trainer.training.selection import Selection, is_due, train

# Runs before the examples are read too, to give the examples their features.
HISTORY_RUNS = 300_000
# Older versions keep their trees, for explain, but lose their bulky held-out forecasts and so cannot be rolled back to.
VERSIONS_WITH_HELD_OUT = 20


class ModelHeld(SlurmfitError):
    def __init__(self, version: int | None) -> None:
        super().__init__(f"model {version} is held by a rollback. Run `slurmfit train` by hand to end the hold.")


def train_cluster(
    store: Store, cluster: str, now: float, only_if_due: bool = False, formulas_of: FormulasOf = no_formulas
) -> Selection | None:
    """Raises ModelHeld if a rollback came meanwhile, or with `only_if_due` at any time since the last training."""
    ours = runs.c.cluster == cluster
    with store.transaction() as connection:
        total = connection.scalar(sa.select(sa.func.count()).where(ours)) or 0
        before = read_state(connection, cluster)
        current = _current(connection, cluster, before.model)
        if only_if_due and current:
            if before.model_held:
                raise ModelHeld(before.model)
            tried_through = int(current.held_out["known_at"].max(initial=0))
            newer = connection.scalar(sa.select(sa.func.count()).where(ours, runs.c.end_time > tried_through)) or 0
            if not is_due(total, total - newer):
                return None
        ends = sa.select(runs.c.end_time).where(ours).order_by(runs.c.end_time.desc()).limit(1)
        history_from = connection.scalar(ends.offset(HISTORY_RUNS)) or 0
        history = list(read_runs(connection, ours, runs.c.end_time >= history_from))
    examples = examples_of(history, formulas_of)
    selection = train(examples, current, total)
    adviser = fit_adviser([each.run for each in examples], feature_table(each.situation for each in examples))
    with store.transaction() as connection:
        # The lock also makes two trainings take different numbers.
        state = lock_state(connection, cluster)
        if state.model_held and (state.model, state.model_held) != (before.model, before.model_held):
            raise ModelHeld(state.model)
        write_state(connection, cluster, model_held=False)
        save_adviser(connection, cluster, adviser)
        return _publish(connection, cluster, selection, now)


def _current(connection: sa.Connection, cluster: str, version: int | None) -> TestedModel | None:
    try:
        return load_tested_model(connection, cluster, version) if version else None
    except SlurmfitError:
        # Training is the way out of a model that is damaged, or in an old format.
        return None


def _publish(connection: sa.Connection, cluster: str, selection: Selection, now: float) -> Selection:
    model, held_out = selection.chosen
    checked = {"held_out": held_out_to_bytes(held_out), "checked_at": now}
    if not selection.published:
        connection.execute(sa.update(models).where(is_version(cluster, model.stored.version)).values(checked))
        return selection
    version = (connection.scalar(sa.select(sa.func.max(models.c.version)).where(models.c.cluster == cluster)) or 0) + 1
    model.stored = replace(model.stored, version=version)
    values = {"cluster": cluster, "created_at": int(now), "score": selection.score, "withdrawn": False}
    connection.execute(sa.insert(models).values(asdict(model.stored) | values | checked))
    old = (models.c.cluster == cluster) & (models.c.version <= version - VERSIONS_WITH_HELD_OUT)
    connection.execute(sa.update(models).where(old, models.c.held_out.is_not(None)).values(held_out=None))
    write_state(connection, cluster, model=version)
    return selection
