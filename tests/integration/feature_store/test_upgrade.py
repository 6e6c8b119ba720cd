"""What a release stored must open whole in every later one. tests/data/format-1 and schema-7 are never edited."""

import gzip
import json
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from msgspec.structs import replace

import feature_store
from feature_store.db import schema
from feature_store.db.erasure import remove_expired_reports
from feature_store.db.ingest import refresh_all_features
from feature_store.db.run_table import read_runs
from feature_store.marker import find_marker
from feature_store.readers.parquet import write_parquet
from feature_store.units import DAY
from tests.integration.feature_store.test_store import add, clean_pass, contents
from tests.support.exports import SACCT, read
from tests.support.runs import family_of
from tests.support.waiting import until

# Written by commits 03e6053 and 4a7f165.
FIRST, SEVENTH = (Path(__file__).parents[2] / "data" / name for name in ("format-1", "schema-7"))
PREDICT = ("predict", "--user", "user1", "-J", "align", "-c4", "--mem=8G", "-t120")


def restore(stored, url, tmp_path, *changes):
    """Fills an empty database as that release would have. `changes` are in SQL."""
    (path := tmp_path / "store.db").write_bytes(gzip.decompress((stored / "store.db.gz").read_bytes()))
    with closing(sqlite3.connect(path)) as old:
        old.executescript(";".join(changes))
    if url.startswith("postgres"):
        copy_store(path, url)


def copy_store(path, url):
    source, target = sa.create_engine(f"sqlite:///{path}"), sa.create_engine(url)
    with source.connect() as old, target.begin() as new:
        config = Config(attributes={"connection": new})
        config.set_main_option("script_location", str(Path(feature_store.__file__).with_name("db") / "migrations"))
        command.upgrade(config, old.scalar(sa.text("SELECT version_num FROM alembic_version")))
        tables = sa.MetaData()
        tables.reflect(new, only=lambda name, _: name != "alembic_version")
        for table in tables.sorted_tables:
            if rows := old.execute(table.select()).mappings().all():
                new.execute(table.insert(), rows)
    source.dispose()
    target.dispose()


def upgrade(site, stored, url, tmp_path, *changes):
    site.configure(cluster="demo", mode="enforce", require_guardian=False, ingest={"stale_after": "36500-0"})
    site.pretend_slurm().configure(database=url)
    restore(stored, url, tmp_path, *changes)
    shutil.copytree(stored / "journal", site.state.journal)


def decide(site, **fields):
    token = find_marker(site.ask(**fields)).token
    return next(decision for decision in site.json("log") if decision["token"] == token)


def test_the_first_store_and_journal_open_whole_and_its_model_is_replaced(site, database_url, tmp_path):
    upgrade(site, FIRST, database_url, tmp_path)
    assert len(site.json("jobs")) == 150
    delivered, journalled = site.json("log")
    assert (delivered["memory_mib"], journalled["memory_mib"], journalled["job_id"]) == (1393, 2048, "7")
    (story,) = site.json("explain", "7")
    memory = story["memory"]
    assert (len(memory["ladder"]), len(story["events"]), story["model"]) == (24, 1, 1)
    assert memory["predicted"][0] < memory["predicted"][2] < memory["given"] == 2048
    assert "The hourly training replaces it" in site.refusal(*PREDICT)
    site.serve()
    assert decide(site)["reason"] == "no_model"
    assert "published model 2" in site.run("train", "--if-due").stdout
    until(lambda: site.status().model == 2)
    assert decide(site)["time_limit_s"] < 7200
    assert site.json(*PREDICT)[0]["used_cpus"] > 1
    assert "no earlier model" in site.refusal("model", "rollback")


def test_a_store_and_journal_of_schema_7_show_what_they_showed_then(site, store, database_url, tmp_path):
    upgrade(site, SEVENTH, database_url, tmp_path)
    shown = json.loads(gzip.decompress((SEVENTH / "shown.json.gz").read_bytes()))
    for name in ("jobs", "log"):
        now = site.json(name)
        assert [{key: new[key] for key in old} for old, new in zip(shown[name], now, strict=True)] == shown[name]
    for job_id in ("900", "907"):
        (old,), (new,) = shown[f"explain {job_id}"], site.json("explain", job_id)
        assert (new["model"], new["policy"], len(new["events"])) == (1, old["policy"], len(old["events"]))
        for part in ("memory", "time_limit"):
            for key in ("asked", "given", "used", "drivers", "method"):
                assert new[part][key] == old[part][key]
            for key in ("predicted", "ladder"):
                np.testing.assert_allclose(new[part][key], old[part][key], rtol=1e-4)
    with store.transaction() as connection:
        assert remove_expired_reports(connection, DAY, time.time() + 999 * DAY, "demo") == 0
    assert "n2" in site.run("report", "-j", "901_3", "--json").stdout
    assert "not due" in site.run("train", "--if-due").stdout
    site.serve()
    decision = decide(site)
    assert (decision["model"], decision["time_limit_s"] < 7200) == (1, True)
    assert decide(site, user="user3")["reason"] == "paused"
    assert "published model 2" in site.run("train").stdout


def test_a_rollback_from_before_the_upgrade_is_held(site, database_url, tmp_path):
    newer = "CREATE TEMP TABLE newer AS SELECT * FROM models; UPDATE newer SET version = 2, withdrawn = 1"
    upgrade(site, SEVENTH, database_url, tmp_path, newer, "INSERT INTO models SELECT * FROM newer")
    assert "model 1 is held by a rollback" in site.run("train", "--if-due").stdout
    assert [model["held"] for model in site.json("model", "list")] == [True, False]
    assert "version 1 is held by a rollback" in site.run("doctor", fails=None).stdout


def test_stored_runs_gain_gpu_fields_and_features_for_their_hints(store, database_url, tmp_path):
    restore(FIRST, database_url, tmp_path, "UPDATE runs SET size_hints = 'n=' || elapsed_s WHERE name LIKE 'sort%'")
    runs, features = contents(store, "demo")
    assert {(run.gpus, run.gpu_utilisation, run.gpu_memory_mib) for run in runs} == {(0, None, None)}
    refresh_all_features(store)
    gained = dict(contents(store, "demo")[1].items() - features.items())
    assert len(gained.keys() - {run.program for run in runs}) == 1
    assert gained.items() <= clean_pass(runs)[1].items()
    measured = replace(runs[0], gpus=2, gpu_utilisation=0.25, gpu_memory_mib=3072.0)
    assert add(store, [measured], "demo") == 1
    assert contents(store, "demo")[0][0] == measured


def test_stored_runs_count_for_the_families_that_their_names_have_now(site, store, database_url, tmp_path):
    # Two names that were one family, and a family that was scattered. The digests are those of the earlier release.
    renamed = "UPDATE runs SET name = {}, family = {} WHERE user = 'user1' AND name LIKE 'align%' AND rowid % 4 = {}"
    former = {
        "Class2D": 5132865212179315697,
        "Class3D": 5132865212179315697,
        "wrap": 9183650110880749032,
        "STAR__liver_": 2271879865136422257,
    }
    changes = [renamed.format(f"'{name}'", family, index) for index, (name, family) in enumerate(former.items())]
    upgrade(site, SEVENTH, database_url, tmp_path, *changes)
    refresh_all_features(store)
    runs, features = contents(store, "demo")
    assert all(run.family == family_of(run.user, run.name) for run in runs)
    assert all(
        features[key] == summary for key, summary in clean_pass(runs)[1].items() if key in {r.family for r in runs}
    )
    for stored, options in (("Class3D", "-JClass3D"), ("STAR__liver_", "-JSTAR__lung_"), ("wrap", "--wrap=gzip")):
        (advice,) = site.json("predict", "--user", "user1", options, "--mem=8G", "-t120")
        assert advice["family_runs"] == min(16, sum(run.name == stored for run in runs)) > 0


def test_a_peak_that_was_overstated_on_several_nodes_is_corrected_by_ingesting_again(store, database_url, tmp_path):
    restore(SEVENTH, database_url, tmp_path, "UPDATE runs SET nodes = 3 WHERE job_id = '900'")
    with store.transaction() as connection:
        (old,) = read_runs(connection, schema.runs.c.job_id == "900")
    right = replace(old, peak_memory_mib=old.peak_memory_mib / 2, peak_trusted=False)
    assert add(store, [replace(right, peak_memory_mib=None)], "demo") == 0
    assert add(store, [right], "demo") == 1
    with store.transaction() as connection:
        assert list(read_runs(connection, schema.runs.c.job_id == "900")) == [right]


def test_stored_runs_gain_their_nodes_when_they_are_ingested_again(store, database_url, tmp_path):
    restore(SEVENTH, database_url, tmp_path)
    old = contents(store, "demo")[0]
    assert {(run.node_list, run.backfilled) for run in old} == {("", False)}
    placed = replace(old[0], node_list="n1", backfilled=True)
    assert (add(store, [placed], "demo"), add(store, [old[0]], "demo")) == (1, 0)
    assert contents(store, "demo")[0] == [placed, *old[1:]]


def test_the_first_parquet_columns_are_enough(tmp_path):
    runs, path = read((SACCT / "recorded/26.05-cgroup/duplicates.psv").read_bytes()).runs, tmp_path / "runs.parquet"
    write_parquet(runs, path)
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(path).select(range(27)), path)
    assert pyarrow.parquet.read_schema(path).names[-1] == "size_hints"
    assert read(path.read_bytes()).runs == [
        replace(run, raw_job_id=None, program=0, script=0, node_list="", backfilled=False) for run in runs
    ]
