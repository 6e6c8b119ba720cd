"""No record, whatever it holds, blocks those behind it. Tests that take `store` run on SQLite and on Postgres."""

import itertools
import json
import math
import time
from typing import get_args

import msgspec
import psycopg
import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from feature_store.db import schema
from feature_store.db.decision_log import deliver_journal
from feature_store.db.decision_queries import read_log
from feature_store.db.ingest import refresh_all_features, store_runs
from feature_store.db.run_table import read_runs
from feature_store.db.store import COPY_FROM_ROWS, Store
from feature_store.errors import SlurmfitError
from feature_store.journal.records import DecisionRecord, Event, EventKind, PolicyRecord, Sighting
from feature_store.journal.segments import Journal, segments
from feature_store.marker import Change, Marker, new_token
from job_submit.cli.demo.history import KINDS
from job_submit.guardian.history_queries import accounted_endings, event_counts, harm_events
from job_submit.policy.outcomes import Outcomes
from tests.support.history import generated_export
from tests.support.runs import START, generated_runs, run
from tests.support.site import Site
from tests.support.waiting import until
from trainer.training.from_store import train_cluster

NUMBERS = itertools.count(10_000)
# Text that does not compress, since Postgres compresses the keys of an index.
WIDE = "".join(chr(0x10000 + number**3 % 0xFFFFF) for number in range(3000))
EDGES = [-1, 0, 1, *(2**bits + step for bits in (29, 31, 32, 42, 53, 63, 64) for step in (-1, 0)), -(2**63) - 1, 10**40]
ODD = {
    int: EDGES,
    float: [*map(float, EDGES), math.nan, math.inf, 5e-324, 1e-300, 1e300],
    str: ["", "\0", "a\tb\n", WIDE[:64], WIDE[:255], WIDE],
}
LARGEST_MARKER = Marker(new_token(START), 2**63 - 1, Change(10**10 - 1, 10**10 - 1), True, Change(10**7 - 1, 1))
many = settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])


def decision(user="user1", **changes):
    return replace(DecisionRecord(new_token(START), "north", START, user), **changes)


def poison(user="user1", **changes):
    return decision(user, requested_memory_mib=16 * 10**18, **changes)


def oddities(record, more=()):
    """Changes to a few fields, mostly of the right type."""

    def change(field):
        plain = (get_args(field.type) or [field.type])[0]
        return st.tuples(st.just(field.name), st.sampled_from([*ODD.get(plain, ()), None, "7", 1.5, *more]))

    return st.lists(st.one_of(*map(change, msgspec.structs.fields(record))), min_size=1, max_size=3).map(dict)


def odd_lines():
    records = [
        decision(),
        Sighting("north", "1", "user1", str(LARGEST_MARKER), 1),
        Event(LARGEST_MARKER.token, "1", EventKind.RESCUED, "", "north", START, "user1", 7),
        PolicyRecord("north", START, "", ""),
    ]
    changed = [oddities(each).map(msgspec.to_builtins(each).__or__).map(msgspec.json.encode) for each in records]
    noise = st.binary(min_size=1).filter(lambda line: b"\n" not in line and line.strip())
    return st.one_of(*changed, noise, st.just(b'{"type":"event","new":' + b"[" * 100_000))


def write_segment(directory, *records):
    directory.mkdir(parents=True, exist_ok=True)
    lines = [each if isinstance(each, bytes) else msgspec.json.encode(each) for each in records]
    (directory / f"{next(NUMBERS)}.jsonl").write_bytes(b"\n".join(lines))


def kept(path):
    return [line.split(b"\t", 2)[2] for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def logged(store):
    """The tokens in the log, after every query that the server makes of the same tables."""
    with store.transaction() as connection:
        outcomes = Outcomes()
        for ending in accounted_endings(connection):
            outcomes.add(ending)
        for event in harm_events(connection, "north", 0):
            outcomes.add_event(event)
        msgspec.json.decode(msgspec.json.encode(outcomes), type=Outcomes)
        event_counts(connection, "north", 0)
        return {entry["token"] for entry in read_log(connection)}


@pytest.fixture
def store(database_url, tmp_path):
    opened = Store(database_url, tmp_path / "set-aside.tsv")
    yield opened
    opened.close()


@pytest.mark.parametrize("copy_from_rows", [1, COPY_FROM_ROWS])
@many
@given(lines=st.lists(odd_lines(), min_size=1, max_size=8))
def test_no_journal_line_blocks_another(store, tmp_path, monkeypatch, copy_from_rows, lines):
    monkeypatch.setattr("feature_store.db.store.COPY_FROM_ROWS", copy_from_rows)
    before, after, later = decision(), decision(), decision()
    write_segment(tmp_path / "journal", before, *lines, after)
    write_segment(tmp_path / "journal", later)
    store.set_aside.unlink(missing_ok=True)
    deliver_journal(store, tmp_path / "journal", "north")
    tokens, aside = logged(store), kept(store.set_aside)
    assert segments(tmp_path / "journal") == []
    assert {before.token, after.token, later.token} <= tokens
    assert set(aside) <= set(lines)
    for record in map(json.loads, set(lines) - set(aside)):
        assert record["type"] != "decision" or record["token"] in tokens


def test_no_run_blocks_another_or_stops_features_and_training(store, tmp_path):
    write_segment(tmp_path / "journal", Sighting("north", "1", "user1", str(LARGEST_MARKER), 1))
    deliver_journal(store, tmp_path / "journal", "north")
    store_runs(store, generated_runs(200), "north", START)

    @many
    @given(st.lists(st.tuples(oddities(run(), ["\ud800"]), st.booleans()), min_size=1, max_size=12))
    def check(changes):
        def usual(**changes):
            return run(next(NUMBERS), submit_time=START - 3600, **changes)

        odd = [replace(usual(token=LARGEST_MARKER.token if marked else None), **each) for each, marked in changes]
        last = usual()
        store.set_aside.unlink(missing_ok=True)
        store_runs(store, [*odd, last], "north", START)
        refresh_all_features(store)
        logged(store)
        with store.transaction() as connection:
            stored = set(connection.scalars(sa.select(schema.runs.c.job_id)))
        aside = [json.loads(line) for line in kept(store.set_aside)]
        assert last.job_id in stored
        for each in odd:
            assert each.job_id in stored or json.dumps(msgspec.structs.asdict(each)) in map(json.dumps, aside)

    check()
    assert train_cluster(store, "north", START).chosen


def test_runs_whose_sum_would_overflow_are_set_aside_once(store):
    huge = [run(number, cpus=2**29 - 1, elapsed_s=2**31) for number in range(1, 20)]
    assert [store_runs(store, [*huge, run(20)], "north", START) for _ in range(2)] == [1, 0]
    assert len(kept(store.set_aside)) == len(huge)
    assert logged(store) == set()


def test_what_only_the_database_refuses_is_set_aside(postgres, tmp_path):
    with psycopg.connect(host=str(postgres.directory), user="test", dbname="postgres", autocommit=True) as connection:
        connection.execute("CREATE DATABASE latin ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    store = Store(f"postgresql+psycopg://test@/latin?host={postgres.directory}", tmp_path / "set-aside.tsv")
    records = [decision(name="解析" if number == 300 else "é") for number in range(2 * COPY_FROM_ROWS)]
    write_segment(tmp_path / "journal", *records)
    deliver_journal(store, tmp_path / "journal", "north")
    assert kept(store.set_aside) == [msgspec.json.encode(records.pop(300))]
    assert logged(store) == {each.token for each in records}
    assert store_runs(store, [run(1), run(2, name="解析"), run(3)], "north", START) == 2
    with store.transaction() as connection:
        assert [each.job_id for each in read_runs(connection)] == ["1", "3"]
    store.close()


def test_a_store_that_is_down_has_nothing_set_aside(postgres, tmp_path):
    store, good = Store(postgres.new_database(), tmp_path / "set-aside.tsv"), decision()
    assert logged(store) == set()
    write_segment(tmp_path / "journal", poison(), good)
    postgres.stop()
    try:
        with pytest.raises(SlurmfitError, match="cannot use the store"):
            deliver_journal(store, tmp_path / "journal", "north")
        with pytest.raises(SlurmfitError, match="cannot use the store"):
            store_runs(store, [run()], "north", START)
    finally:
        postgres.start()
    assert not store.set_aside.exists()
    deliver_journal(store, tmp_path / "journal", "north")
    assert (logged(store), len(kept(store.set_aside))) == ({good.token}, 1)
    store.close()


def test_a_segment_waits_until_its_records_can_be_set_aside_and_holds_up_no_other(store, tmp_path):
    later = decision()
    write_segment(tmp_path / "journal", poison())
    write_segment(tmp_path / "journal", later)
    store.set_aside.mkdir()
    with pytest.raises(IsADirectoryError):
        deliver_journal(store, tmp_path / "journal", "north")
    assert (logged(store), len(segments(tmp_path / "journal"))) == ({later.token}, 1)


def test_a_segment_that_is_being_written_is_read_past_a_refused_record(store, tmp_path):
    journal, good = Journal(tmp_path / "journal"), decision()
    journal.append(poison())
    journal.append(good)
    deliver_journal(store, tmp_path / "journal", "north", peek=True)
    assert (logged(store), kept(store.set_aside)) == ({good.token}, [])
    journal.close()


def test_ingest_and_doctor_say_so_and_erasure_covers_what_was_set_aside(database_url):
    with Site(database=database_url, cluster="north") as site:
        theirs = poison("bo", name='"user":"zoë"')
        write_segment(site.state.journal, poison("zoë"), b'{"type":"decision","user":"zo\xc3\xab","na', theirs)
        export = site.write("history.psv", generated_export(20, time.time(), KINDS, 0))
        assert "slurmfit: set aside 3 of the records" in site.run("ingest", export).stderr
        assert "the store refused 3 of the records" in site.run("doctor", fails=None).stdout
        site.run("forget", "zoë")
        assert kept(site.state.set_aside) == [msgspec.json.encode(theirs)]
        site.state.set_aside.write_bytes(
            b"%d\tcause\told\n" % (time.time() - 10**7) + site.state.set_aside.read_bytes()
        )
        site.configure(ingest={"retention": "90-0"})
        site.run("ingest", export)
        assert kept(site.state.set_aside) == [msgspec.json.encode(theirs)]


def test_the_server_answers_the_largest_requests_and_logs_what_it_sets_aside(site):
    server = site.pretend_slurm().learn(200).serve()
    most = 2**32 - 3
    for request in ({"mib_per_node": -1, "mib_per_cpu": most, "cpus": most}, {"nodes": most, "minutes": most}):
        assert site.ask(**request).startswith("1 m t slurmfit:")
    server.wait_for("set aside 1 of the records")
    assert until(lambda: site.json("log"))[0]["reason"] == "over_site_limit"
