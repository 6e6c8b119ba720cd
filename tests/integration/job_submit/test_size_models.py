import pytest

from feature_store.db.clusters import read_state
from feature_store.db.erasure import remove_user
from feature_store.db.feature_table import read_summaries, summaries_of
from feature_store.db.ingest import refresh_all_features, store_runs
from feature_store.db.store import Store
from feature_store.marker import find_marker
from job_submit.advice.prediction import predict_job
from job_submit.advice.sbatch import request_of
from tests.support.hinted import export_of
from tests.support.runs import START
from tests.support.waiting import until
from tests.unit.trainer.test_size_models import RUNS, past_of, solver
from trainer.features.size_model import size_models_key, unpack_models
from trainer.training.family_sizes import no_formulas
from trainer.training.registry import refresh_size_models

KEY = size_models_key(RUNS[0].family)


def add(store, runs):
    store_runs(store, runs, "north", START)
    refresh_all_features(store)
    return refresh_size_models(store, no_formulas, "plain")


def stored(store):
    with store.transaction() as connection:
        return summaries_of(connection, "north", [KEY])


def test_the_store_has_the_models_of_a_replay_and_servers_are_told_of_them(store):
    runs = [solver(number) for number in range(700)]
    assert add(store, runs[600:]) == 1
    store_runs(store, runs[:600], "north", START)
    refresh_all_features(store)
    with store.transaction() as connection:
        followed = read_state(connection, "north").features_revision
    assert refresh_size_models(store, no_formulas, "plain") == 1
    with store.transaction() as connection:
        assert read_state(connection, "north").features_revision > followed
        assert dict(read_summaries(connection, "north", followed, 10)) == {KEY: past_of(runs).summaries([KEY])}


def test_a_family_is_fitted_again_only_for_new_runs_or_rules_and_is_forgotten_with_its_user(store):
    assert (add(store, RUNS[:4]), add(store, RUNS), add(store, RUNS)) == (0, 1, 0)
    assert refresh_size_models(store, lambda _: (None, "n^1.5 / cpus"), "with a formula") == 1
    assert [each.model.basis.method for each in unpack_models(stored(store))] == ["grid", "normalised_grid"]
    with store.transaction() as connection:
        remove_user(connection, "user1")
    assert unpack_models(stored(store)) == []


def test_a_refresh_for_some_jobs_looks_only_at_the_owners_of_those_with_hints(store):
    store_runs(store, [*RUNS, solver(200, size_hints=None)], "north", START)
    assert [refresh_size_models(store, no_formulas, "plain", ids) for ids in ([], ["200"], ["7"])] == [0, 0, 1]


def test_a_user_who_is_forgotten_during_a_fit_stays_forgotten(store):
    def forgetting(run):
        with store.transaction() as connection:
            remove_user(connection, run.user)
        return None, None

    add(store, RUNS)
    assert refresh_size_models(store, forgetting, "other") == 0
    assert unpack_models(stored(store)) == []


def advice(site, comment):
    fields = request_of(["-J", "align", "-c2", "--comment", comment], False)
    return predict_job(Store(site.config.database_url), site.config, None, "user1", fields)


def test_advice_needs_no_model_and_caps_follow_the_grid_once_there_is_one(site):
    site.configure(mode="enforce", require_guardian=False)
    site.run("ingest", site.write("runs.psv", export_of(RUNS)))
    job, result = solver(0, 300, 2, noise=0), advice(site, "size.n=300")["result"]
    assert (result["time_method"], result["time_runs"], result["memory_method"]) == ("grid", 120, "grid")
    assert result["likely_time_s"] == pytest.approx(job.elapsed_s, rel=0.06)
    assert result["likely_memory_mib"] == pytest.approx(job.peak_memory_mib, rel=0.06)

    with Store(site.config.database_url).transaction() as connection:
        assert len(unpack_models(summaries_of(connection, "default", [KEY]))) == 2

    site.run("train")
    assert "  Run time is from a sparse grid, on 120 runs like it" in advice(site, "size.n=300")["lines"]
    unread = "\n".join(advice(site, "size.n=big size.m=3")["lines"])
    assert "Run time is from the usual model, on 16 runs like it" in unread
    assert "Ignored size.n=big. Give up to 8 hints" in unread

    site.pretend_slurm().serve()
    request = {"comment": "size.n=300", "cpus": 2, "mib_per_node": 65536}
    marker = until(lambda: (found := find_marker(site.ask(**request))).memory_cap and found)
    assert job.peak_memory_mib < marker.memory_mib.applied < 2 * job.peak_memory_mib
    assert site.run("explain", marker.token).stdout.count("Forecast from a sparse grid, on 97 runs like it") == 2
