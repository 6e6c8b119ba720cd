"""What the first release stored must open whole in every later one. tests/data/format-1 is never edited."""

import gzip
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from msgspec.structs import replace

import feature_store
from feature_store.db import schema
from feature_store.db.feature_table import summaries_of
from feature_store.db.ingest import refresh_all_features
from feature_store.db.store import Store
from feature_store.marker import find_marker
from feature_store.readers.parquet import write_parquet
from feature_store.records import Submission
from job_submit.server.evidence import unpack_evidence
from tests.integration.feature_store.test_store import add, clean_pass, contents
from tests.support.exports import SACCT, read
from trainer.features import first_format
from trainer.features.inputs import LIMITS
from trainer.model.forecast import Forecaster
from trainer.training.registry import load_model

STORED = Path(__file__).parents[2] / "data/format-1"


def copy_first_store(path, url):
    """Fills an empty database as the first release would have."""
    source, target = sa.create_engine(f"sqlite:///{path}"), sa.create_engine(url)
    with source.connect() as old, target.begin() as new:
        config = Config(attributes={"connection": new})
        config.set_main_option("script_location", str(Path(feature_store.__file__).with_name("db") / "migrations"))
        command.upgrade(config, "0001")
        tables = sa.MetaData()
        tables.reflect(new, only=lambda name, _: name != "alembic_version")
        for table in tables.sorted_tables:
            if rows := old.execute(table.select()).mappings().all():
                new.execute(table.insert(), rows)
    source.dispose()
    target.dispose()


def test_the_first_store_model_and_journal_open_whole(site, database_url, tmp_path):
    site.configure(cluster="demo", mode="enforce", require_guardian=False, ingest={"stale_after": "36500-0"})
    site.pretend_slurm().configure(database=database_url)
    (tmp_path / "store.db").write_bytes(gzip.decompress((STORED / "store.db.gz").read_bytes()))
    if database_url.startswith("postgres"):
        copy_first_store(tmp_path / "store.db", database_url)
    shutil.copytree(STORED / "journal", site.state.journal)
    assert len(site.json("jobs")) == 150
    delivered, journalled = site.json("log")
    assert (delivered["memory_mib"], journalled["memory_mib"], journalled["job_id"]) == (1393, 2048, "7")
    (story,) = site.json("explain", "7")
    assert (len(story["memory"]["drivers"]), len(story["events"]), story["model"]) == (3, 1, 1)
    assert site.json("predict", "--user", "user1", "-J", "align", "-c4", "--mem=8G", "-t120")[0]["used_cpus"] > 1
    site.serve()
    assert find_marker(site.ask()).memory_cap


def test_stored_runs_gain_gpu_fields_and_features_for_their_hints(store, database_url, tmp_path):
    (path := tmp_path / "store.db").write_bytes(gzip.decompress((STORED / "store.db.gz").read_bytes()))
    with closing(sqlite3.connect(path)) as first, first:
        first.execute("UPDATE runs SET size_hints = 'n=' || elapsed_s WHERE name LIKE 'sort%'")
    if database_url.startswith("postgres"):
        copy_first_store(path, database_url)
    runs, features = contents(store, "demo")
    assert {(run.gpus, run.gpu_utilisation, run.gpu_memory_mib) for run in runs} == {(0, None, None)}
    refresh_all_features(store)
    gained = dict(contents(store, "demo")[1].items() - features.items())
    assert len(gained) == 1
    assert gained.items() <= clean_pass(runs)[1].items()
    measured = replace(runs[0], gpus=2, gpu_utilisation=0.25, gpu_memory_mib=3072.0)
    assert add(store, [measured], "demo") == 1
    assert contents(store, "demo")[0][0] == measured


def test_the_first_parquet_columns_are_enough(tmp_path):
    runs, path = read((SACCT / "recorded/26.05-cgroup/duplicates.psv").read_bytes()).runs, tmp_path / "runs.parquet"
    write_parquet(runs, path)
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(path).select(range(27)), path)
    assert pyarrow.parquet.read_schema(path).names[-1] == "size_hints"
    assert read(path.read_bytes()).runs == [replace(run, raw_job_id=None) for run in runs]


def test_the_first_model_and_features_give_the_forecast_that_was_recorded(tmp_path):
    (tmp_path / "store.db").write_bytes(gzip.decompress((STORED / "store.db.gz").read_bytes()))
    with Store(f"sqlite:///{tmp_path}/store.db").transaction() as connection:
        now, family, evidence = connection.execute(sa.select(*schema.decisions.c["time", "family", "evidence"])).one()
        job = Submission("user1", "align", family, 1, 4, 8192, 7200)
        model = load_model(connection, "demo", 1)
        inputs = Forecaster(model).forecast(job, partial(summaries_of, connection, "demo"), now).inputs
    recorded_curves, recorded_inputs = unpack_evidence(evidence)
    # A model answers for any limit, so the candidate limits are free to change.
    inputs[:, LIMITS] = recorded_inputs[:, LIMITS]
    np.testing.assert_allclose(inputs, [first_format.with_margins(row) for row in recorded_inputs], atol=1e-5)
    for curve, recorded in zip(model.curves_of_job(inputs), recorded_curves, strict=True):
        np.testing.assert_allclose(curve.chances, recorded.chances, atol=1e-5)
