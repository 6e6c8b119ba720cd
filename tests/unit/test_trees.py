"""The C modules against LightGBM itself, and against damaged input."""

import lightgbm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feature_store import _windows
from tests.support.runs import generated_runs
from trainer.baseline import rows_and_terms, sigmoid
from trainer.dataset import Dataset
from trainer.inputs import COLUMN_NAMES, LADDER
from trainer.timeline import examples_of
from trainer.training import fit_model
from trainer.trees import Trees, boost


@pytest.fixture(scope="module")
def sample():
    random = np.random.default_rng(0)
    rows = random.normal(size=(600, 4)).round(1).astype(np.float32)
    labels = rows[:, 0] * rows[:, 1] + rows[:, 2]
    rows[random.random(600) < 0.2, :2] = np.nan
    return rows, boost({"num_leaves": 8}, 20, rows, labels)


def test_trees_score_as_lightgbm_does_with_values_missing_or_not_seen_missing(sample):
    rows, text = sample
    rows = np.concatenate([rows, rows[:, ::-1]])
    np.testing.assert_allclose(Trees(text, 4).scores(rows), lightgbm.Booster(model_str=text).predict(rows), atol=1e-5)


def test_a_tree_with_one_leaf_scores(sample):
    rows, _ = sample
    assert Trees(boost({}, 3, rows, np.full(len(rows), 2.0)), 4).scores(rows[:2]).tolist() == [2, 2]


def test_one_walk_of_a_ladder_equals_lightgbm_on_each_rung():
    data = Dataset(examples_of(generated_runs(500)))
    model = fit_model(data, 400, 1, 400)
    inputs = data.inputs[:, 0]
    rows, terms = rows_and_terms(inputs, inputs[:, LADDER])
    booster = lightgbm.Booster(model_str=model.stored.memory_trees)
    corrections = booster.predict(rows.reshape(-1, len(COLUMN_NAMES)), raw_score=True).reshape(len(inputs), -1)
    chances = sigmoid(corrections + terms @ np.frombuffer(model.stored.memory_weights, "f"))
    falling = np.maximum.accumulate(chances[:, ::-1], axis=1)[:, ::-1]
    assert np.ptp(corrections) > 1
    np.testing.assert_allclose(model.outlooks(inputs, 0)[:, 1], falling, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("left_child", "0"),
        ("right_child", "9999"),
        ("left_child", "-9999"),
        ("split_feature", "4"),
        ("leaf_value", "nan"),
    ],
)
def test_trees_that_would_lead_astray_are_refused(sample, name, first):
    before, found, after = sample[1].partition(f"\n{name}=")
    with pytest.raises(ValueError, match="damaged"):
        Trees(f"{before}{found}{first} {after.partition(' ')[2]}", 4)


@given(st.integers(0, 40).flatmap(lambda entries: st.binary(min_size=68 + 33 * entries, max_size=69 + 33 * entries)))
def test_any_bytes_are_summarised_or_refused(window):
    if len(window) > 68 and (len(window) - 68) % 33 == 0:
        assert len(_windows.summarise(_windows.merged(window, window[68:]))) == len(_windows.summarise(window))
    else:
        with pytest.raises(ValueError, match="damaged"):
            _windows.summarise(window)
