"""Models name their features, and damaged ones are refused before LightGBM reads them."""

import lightgbm
import numpy as np
import pytest
from msgspec.structs import replace

from feature_store.errors import SlurmfitError
from feature_store.resource import MEMORY
from tests.support.runs import generated_runs
from trainer.features import inputs
from trainer.features.definitions import FEATURES, Feature, Kind
from trainer.features.job import Group
from trainer.model import forecast
from trainer.model.model import Model
from trainer.model.trees import Trees, boost
from trainer.training.examples import dataset_of, examples_of
from trainer.training.fitting import fit_model


@pytest.fixture(scope="module")
def trees():
    rows = np.random.default_rng(0).normal(size=(600, 4)).round(1).astype(np.float32)
    return boost({"num_leaves": 8}, 20, rows, rows[:, 0] * rows[:, 1] + rows[:, 2])


@pytest.fixture(scope="module")
def data():
    return dataset_of(examples_of(generated_runs(500)))


@pytest.fixture(scope="module")
def model(data):
    return fit_model(data, 400, 400)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_scores_are_those_of_lightgbms_own_package(trees, kind):
    rows = np.random.default_rng(1).normal(size=(50, 8)).astype(kind)[:, ::2]
    rows[::3, 1] = np.nan
    ours, theirs = Trees(trees), lightgbm.Booster(model_str=trees)
    assert list(ours.feature_names) == theirs.feature_name()
    assert ours.scores(rows).tolist() == theirs.predict(rows, raw_score=True).tolist()
    assert ours.contributions(rows[0]).tolist() == theirs.predict(rows[:1], pred_contrib=True)[0, :-1].tolist()
    assert ours.scores(rows[:0]).tolist() == []
    with pytest.raises(ValueError, match="number of features"):
        ours.scores(rows[:, :3])


def test_a_tree_with_one_leaf_scores():
    rows = np.ones((50, 2))
    assert Trees(boost({}, 3, rows, np.full(50, 2.0))).scores(rows[:2]).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("name", "digit"),
    [("left_child", "0"), ("right_child", "9"), ("split_feature", "4"), ("leaf_value", ""), ("num_class", "2")],
)
def test_trees_that_would_crash_lightgbm_are_refused(trees, name, digit):
    before, found, after = trees.partition(f"\n{name}=")
    with pytest.raises(ValueError, match="damaged"):
        Trees(before + found + digit + after[1:])


def test_one_job_is_scored_as_it_is_among_many(data, model):
    among_many = model.curves(data.inputs[:, MEMORY], MEMORY)
    assert np.ptp(among_many.chances[450]) > 0.5
    np.testing.assert_allclose(
        model.curves_of_job(data.inputs[450])[MEMORY].chances, among_many.chances[450], atol=1e-5
    )


def test_a_new_feature_breaks_no_stored_model(data, model, monkeypatch):
    def third_last_use(runs, job):
        return runs.uses[2] - job.request

    monkeypatch.setattr(
        forecast, "CURRENT", inputs.FeatureSet([Feature(Kind.LEVEL, third_last_use, Group.FAMILY), *FEATURES])
    )
    wider = dataset_of(examples_of(generated_runs(500))).inputs
    assert wider.shape[2] == data.inputs.shape[2] + 1
    np.testing.assert_array_equal(Model(model.stored).features.taken_from(forecast.CURRENT, wider), data.inputs)


def test_a_model_with_a_feature_from_a_later_release_is_refused(model):
    renamed = model.stored.memory_trees.replace("feature_names=request ", "feature_names=novelty ")
    with pytest.raises(SlurmfitError, match="takes the feature novelty, from a newer slurmfit"):
        Model(replace(model.stored, memory_trees=renamed))
