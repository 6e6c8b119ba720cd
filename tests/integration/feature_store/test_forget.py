"""A forgotten user's jobs stay forgotten, whichever way they come again."""

import threading
import time

from msgspec.structs import replace

from feature_store.db import schema
from feature_store.db.decision_log import deliver_journal, write_records
from feature_store.db.erasure import forget_user
from feature_store.db.store import Store
from feature_store.journal.records import Event, EventKind, Sighting
from feature_store.journal.segments import Journal
from feature_store.marker import new_token
from feature_store.original_request import with_original_request
from feature_store.units import DAY
from tests.integration.feature_store.test_node_reports import reported_jobs, send
from tests.integration.feature_store.test_store import DECISION, MARKER, TOKEN, add, clean_pass, contents, log
from tests.support.agents import report_of
from tests.support.history import generated_export
from tests.support.runs import START, run
from tests.support.waiting import until

FORGOTTEN_AT = START + DAY
LATER = FORGOTTEN_AT + DAY


def everything_in(store):
    with store.transaction() as connection:
        return str([connection.execute(table.select()).all() for table in schema.metadata.sorted_tables])


def test_no_run_record_or_report_brings_the_user_back(database_url, tmp_path):
    store, ended, others = Store(database_url, tmp_path / "set-aside.tsv"), run(1), run(2, user="user2")
    add(store, [ended, others])
    assert forget_user(store, "user1", FORGOTTEN_AT) == (1, 0)
    waited = replace(run(3), start_time=LATER, end_time=LATER + 60)
    rerun = with_original_request(run(4, submit_time=LATER), MARKER)
    send(store, report_of(ended), report_of(waited))
    send(store, report_of(ended, node="n2"), report_of(others), user="")
    journal = Journal(tmp_path / "journal")
    for record in (
        DECISION,
        replace(DECISION, token=new_token(LATER), time=LATER, follows=TOKEN),
        replace(DECISION, token=new_token(START), memory_mib=2**64 - 1),
        Sighting("north", "3", "user1", str(MARKER), 1),
        Event(TOKEN, "3", EventKind.EXTENDED, "", "north", LATER, "user1", 1),
    ):
        journal.append(record)
    journal.close()
    deliver_journal(store, tmp_path / "journal", "north")
    assert add(store, [ended, others, waited, rerun, run(5, cpus=2**40)]) == 0
    assert "user1" not in everything_in(store)
    assert "user2" in everything_in(store)
    assert reported_jobs(store) == [2]
    assert not store.set_aside.exists()
    store.close()


def test_jobs_that_are_submitted_afterwards_are_stored(store):
    ahead, new = run(1, submit_time=FORGOTTEN_AT + 3600), run(2, submit_time=LATER)
    add(store, [ahead])
    for _ in range(2):
        forget_user(store, "user1", FORGOTTEN_AT)
    add(store, [ahead, new])
    assert contents(store) == clean_pass([new])


def test_forgetting_waits_for_a_writer_that_is_under_way(store):
    forgetting = threading.Thread(target=forget_user, args=(store, "user1", FORGOTTEN_AT))
    with store.transaction() as connection:
        write_records(connection, [DECISION])
        forgetting.start()
        forgetting.join(1)
    forgetting.join()
    assert log(store) == []


def test_the_name_leaves_the_servers_files_and_the_same_export_does_not_bring_it_back(site):
    site.configure(cluster="demo")
    export = site.write("jobs.psv", generated_export(60, time.time()))
    site.run("ingest", export)
    server = site.pretend_slurm().serve()
    assert all(user in site.state.outcomes.read_text() for user in ("user1", "user2"))
    count = len(site.json("jobs", "-u", "user1"))
    site.run("forget", "user1")
    until(lambda: site.state.outcomes.exists() and "user1" not in site.state.outcomes.read_text())
    assert "user2" in site.state.outcomes.read_text()
    said = site.run("ingest", export).stdout
    assert f"stored 0; {60 - count} already known; skipped 0; left out {count} of forgotten users" in said
    assert site.json("jobs", "-u", "user1") == []
    server.stop()
    until(lambda: not site.state.is_locked("snapshot"))
    site.run("forget", "user2")
    assert [path.name for path in site.state.root.glob("*.json") if "user2" in path.read_text()] == []
