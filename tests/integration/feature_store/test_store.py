"""Each test here runs on SQLite and on Postgres."""

import random

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace

from feature_store.db import ingest, schema
from feature_store.db.clusters import claim_guardianship, local_cluster, read_state
from feature_store.db.decision_log import write_records
from feature_store.db.decision_queries import read_log
from feature_store.db.erasure import forget_user, remove_expired, remove_user
from feature_store.db.ingest import refresh_all_features, store_runs
from feature_store.db.run_table import read_runs
from feature_store.db.store import Store
from feature_store.errors import SlurmfitError
from feature_store.features.families import keys_of
from feature_store.features.summaries import unpack_summaries
from feature_store.journal.records import DecisionRecord, Event, EventKind, Sighting
from feature_store.marker import Change, Marker, new_token
from feature_store.original_request import with_original_request
from feature_store.resource import MEMORY
from job_submit.guardian.history_queries import accounted_endings, harm_events
from job_submit.policy.outcomes import Outcomes
from tests.support.runs import START, generated_runs, run
from trainer.training import from_store
from trainer.training.from_store import ModelHeld, train_cluster
from trainer.training.past import Past
from trainer.training.registry import list_models, load_tested_model, roll_back
from trainer.training.selection import train

RUNS = generated_runs(700)
RUNS[::2] = [replace(each, size_hints=f"n={each.elapsed_s}") for each in RUNS[::2]]
TOKEN = new_token(START + 3600)
MARKER = Marker(TOKEN, run().family, Change(8192, 300), False, Change(120, 5))
DECISION = DecisionRecord(TOKEN, "north", START + 3600.0, "user1", mode="enforce", reason="capped", marker=str(MARKER))
DECISION = replace(DECISION, requested_memory_mib=8192, memory_mib=300)
AS_SACCT_SHOWS_IT = run(requested_memory_mib=300.0, time_limit_s=300)


def add(store, runs, cluster="north"):
    stored = store_runs(store, runs, cluster, START)
    refresh_all_features(store)
    return stored


def contents(store, cluster="north"):
    with store.transaction() as connection:
        runs = [replace(each, cluster="") for each in read_runs(connection, schema.runs.c.cluster == cluster)]
        features = sa.select(*schema.features.c["key", "summary"]).where(schema.features.c.cluster == cluster)
        return sorted(runs, key=lambda each: int(each.job_id)), dict(connection.execute(features).all())


def clean_pass(runs):
    """What a store should hold, worked out by the features that training and replay use."""
    history = Past()
    for each in runs:
        history.add(each)
    return runs, {key: history.summaries([key]) for each in runs for key in keys_of(each.request) if key}


def write(store, *records):
    with store.transaction() as connection:
        write_records(connection, records)


def log(store):
    with store.transaction() as connection:
        return list(read_log(connection))


def test_the_migrations_produce_the_declared_schema(store):
    with store.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_a_store_from_a_newer_release_is_refused(store, database_url):
    with store.transaction() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(SlurmfitError, match="Upgrade slurmfit"), Store(database_url).transaction():
        pass


def test_repeated_and_shuffled_ingests_leave_what_one_clean_pass_does(store):
    shuffled = random.Random(0).sample(RUNS * 2, 2 * len(RUNS))
    assert sum(add(store, shuffled[start : start + 600]) for start in (0, 600, 1200)) == len(RUNS)
    assert contents(store) == clean_pass(RUNS)
    assert add(store, RUNS) == 0


def test_an_ingest_that_dies_midway_can_be_run_again(store, monkeypatch):
    def dying():
        yield from RUNS[:450]
        raise KeyboardInterrupt

    monkeypatch.setattr(ingest, "BATCH_RUNS", 100)
    with pytest.raises(KeyboardInterrupt):
        store_runs(store, dying(), "north", START)
    assert add(store, RUNS) == 300
    assert contents(store) == clean_pass(RUNS)


@pytest.mark.parametrize("order", [1, -1])
def test_the_fuller_copy_of_a_run_wins_in_either_order(store, order):
    without_steps = [replace(each, peak_memory_mib=None, peak_trusted=False, name="cut+", family=1) for each in RUNS]
    for runs in [without_steps, RUNS][::order]:
        add(store, runs)
    assert contents(store) == clean_pass(RUNS)


def test_clusters_do_not_mix_and_unnamed_history_finds_its_cluster(store):
    add(store, RUNS[:50], cluster=None)
    add(store, RUNS[50:100], cluster="north")
    add(store, [replace(each, cluster="south") for each in RUNS[:30]])
    assert (contents(store), contents(store, "south")) == (clean_pass(RUNS[:100]), clean_pass(RUNS[:30]))
    with store.transaction() as connection, pytest.raises(SlurmfitError, match="Set `cluster`"):
        local_cluster(connection, None)


def test_removing_a_user_or_old_runs_leaves_the_features_of_what_remains(store):
    add(store, RUNS)
    write(store, DECISION)
    cutoff = (START - 15 * 86400) // 86400 * 86400
    with store.transaction() as connection:
        assert remove_user(connection, "user1")[1] == 1
        remove_expired(connection, 15 * 86400, START, "north")
    assert contents(store) == clean_pass([each for each in RUNS if each.user != "user1" and each.end_time >= cutoff])
    assert log(store) == []


@pytest.mark.parametrize("order", [1, -1])
def test_a_decision_and_its_run_find_each_other_in_either_order(store, order):
    steps = [
        lambda: write(store, DECISION, DECISION),
        lambda: add(store, [with_original_request(AS_SACCT_SHOWS_IT, MARKER)]),
    ]
    for step in steps[::order] * 2:
        step()
    (entry,) = log(store)
    assert (entry["job_id"], entry["applied"], entry["outcome"], entry["reason"]) == ("1", True, "COMPLETED", "capped")


def test_a_lost_record_is_rebuilt_from_its_marker(store):
    add(store, [with_original_request(AS_SACCT_SHOWS_IT, MARKER)])
    (entry,) = log(store)
    assert (entry["reason"], entry["requested_memory_mib"], entry["time_limit_s"]) == ("rebuilt_from_marker", 8192, 300)


def test_a_run_that_lost_its_marker_gets_its_request_from_the_guardians_sighting(store):
    write(store, DECISION, Sighting("north", "1", "user1", str(MARKER), 1))
    add(store, [AS_SACCT_SHOWS_IT, replace(AS_SACCT_SHOWS_IT, submit_time=START + 10**8)])
    assert [(each.requested_memory_mib, each.token) for each in contents(store)[0]] == [(8192, TOKEN), (300, None)]


def test_spending_counts_kills_before_and_after_ingest(store):
    killed = Event(TOKEN, "1", EventKind.RESCUED, "", "north", START, "user1", 7, 60)
    write(store, killed, killed, replace(killed, job_id="2"))
    add(
        store,
        [run(1, token=TOKEN, applied_memory_mib=300.0, killed_at_mib=300.0), run(2, applied_time_limit_s=30), run(3)],
    )
    outcomes = Outcomes()
    with store.transaction() as connection:
        for ending in accounted_endings(connection):
            outcomes.add(ending)
        assert (
            outcomes.spent.jobs,
            outcomes.spent.killed,
            outcomes.spent.core_seconds_lost,
            outcomes.spent.extended,
        ) == (3, 1, 60, 1)
        kills = list(harm_events(connection, "north", 0))
    assert [outcomes.has_kill_of(event) for event in kills].count(False) == 1
    for event in kills * 2:
        outcomes.add_event(event)
    assert (outcomes.spent.killed, outcomes.harmed_at[7]) == (2, START)


def test_one_guardian_holds_the_lease_at_a_time(store):
    with store.transaction() as connection:
        claims = [("a", 0), ("b", 5), ("a", 8), ("b", 19)]
        assert [claim_guardianship(connection, "north", name, now, now + 10) for name, now in claims] == [
            True,
            False,
            True,
            True,
        ]


def test_models_are_versioned_as_text_and_can_be_rolled_back(store):
    add(store, RUNS[:200])
    assert [train_cluster(store, "north", START).chosen.model.stored.version for _ in range(2)] == [1, 2]
    assert train_cluster(store, "north", START, only_if_due=True) is None
    with store.transaction() as connection:
        assert load_tested_model(connection, "north", 2).model.stored.memory_trees.startswith("tree\n")
        assert roll_back(connection, "north", None) == read_state(connection, "north").model == 1
        assert [row.withdrawn for row in list_models(connection, "north")] == [False, True]
        with pytest.raises(SlurmfitError, match="no earlier model"):
            roll_back(connection, "north", None)


def current_model(store):
    with store.transaction() as connection:
        state = read_state(connection, "north")
    return state.model, state.model_held


def go_back(store):
    with store.transaction() as connection:
        roll_back(connection, "north", None)


def test_a_rollback_outlasts_scheduled_training_and_ends_with_one_by_hand(store):
    add(store, RUNS[:200])
    for _ in range(2):
        train_cluster(store, "north", START)
    go_back(store)
    add(store, RUNS[200:500])
    with pytest.raises(ModelHeld, match="model 1 is held"):
        train_cluster(store, "north", START, only_if_due=True)
    assert current_model(store) == (1, True)
    train_cluster(store, "north", START)
    assert current_model(store) == (3, False)
    add(store, RUNS[500:])
    assert train_cluster(store, "north", START, only_if_due=True)


def test_a_rollback_outlasts_a_training_that_was_under_way(store, monkeypatch):
    add(store, RUNS[:200])
    for _ in range(2):
        train_cluster(store, "north", START)
    monkeypatch.setattr(from_store, "train", lambda *arguments: go_back(store) or train(*arguments))
    with pytest.raises(ModelHeld):
        train_cluster(store, "north", START)
    assert current_model(store) == (1, True)


def test_a_store_that_cannot_be_used_says_why():
    with (
        pytest.raises(SlurmfitError, match=r"cannot use the store .* Check that it is running"),
        Store("postgresql+psycopg:///gone?host=/nonexistent").transaction(),
    ):
        pass


def test_users_share_the_group_of_a_program_until_one_is_forgotten(store):
    own, other = run(1), run(2, user="user2", peak_memory_mib=900.0)
    add(store, [own, other])
    assert unpack_summaries(contents(store)[1][own.program])[MEMORY].count == 2
    forget_user(store, "user2", START + 10 * 3600)
    assert contents(store) == clean_pass([own])
