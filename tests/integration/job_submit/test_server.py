"""The real server under each fault."""

import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import threading
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from feature_store.db import schema
from feature_store.db.store import Store
from feature_store.journal.records import Event, EventKind
from feature_store.journal.segments import Journal, segments
from feature_store.marker import find_marker
from feature_store.slurm.load import Load, PartitionLoad
from job_submit.cli.demo.history import KINDS, Kind
from job_submit.state.directory import publish
from tests.support.history import generated_export
from tests.support.lua import submit
from tests.support.postgres import Postgres
from tests.support.site import Site
from tests.support.waiting import needs, until

ENFORCING = {"mode": "enforce", "require_guardian": False, "burst": 100_000, "cluster": "demo"}
NEWCOMER = KINDS[0]._replace(user="user9")


@pytest.fixture(scope="module")
def trained():
    with Site(**ENFORCING) as site:
        yield site.learn().state.sqlite


@pytest.fixture
def site(trained):
    with Site(**ENFORCING) as fresh:
        shutil.copy(trained, fresh.pretend_slurm().state.sqlite)
        yield fresh


def is_capped(site, **fields):
    marker = find_marker(site.ask(**fields))
    return bool(marker and marker.memory_cap and marker.time_cap)


def tokens(site):
    return [entry["token"] for entry in site.json("log")]


def test_the_module_and_the_server_change_a_job_and_record_it(site):
    site.configure(rule=[{"match": {"name": "quiet*"}, "mode": "off"}])
    site.serve()
    site.run("hook", "install", "etc")
    capped, off = submit(site.directory / "etc/job_submit.lua", {}, {"name": "quiet"}, version="5.4")
    first, second = site.json("log")
    assert (
        (capped["min_mem_per_node"], capped["time_limit"] * 60)
        == (first["memory_mib"], first["time_limit_s"])
        != (8192, 7200)
    )
    assert (second["reason"], "admin_comment" in off) == ("mode_off", False)
    assert 'rule 1: {"match": {"name": "quiet*"}' in site.run("explain", second["token"]).stdout
    assert site.socket.stat().st_mode & 0o777 == 0o660


def test_a_module_of_another_release_gets_no_answer(site):
    server = site.serve()
    assert is_capped(site, a_field_from_the_future=1)
    assert site.ask(protocol=1) == site.ask(protocol=3) == ""
    server.wait_for("run `slurmfit hook install`")


def test_with_no_model_it_says_so_and_then_follows_the_store():
    with Site(**ENFORCING) as site:
        server = site.pretend_slurm().serve()
        assert "has no model, so no job is changed. Run `slurmfit ingest`" in server.log
        assert not is_capped(site)
        site.learn()
        until(lambda: is_capped(site))
        assert not is_capped(site, user="user9")
        site.run("ingest", site.write("more.psv", generated_export(20, time.time() + 999, (NEWCOMER,))))
        until(lambda: is_capped(site, user="user9"))
        site.run("forget", "user9")
        until(lambda: not is_capped(site, user="user9"))


def test_with_unknown_limits_nothing_changes(site):
    site.state.limits.unlink()
    assert "cannot read the site's limits" in site.serve().log
    assert not is_capped(site)
    assert site.json("log")[0]["reason"] == "limits_unknown"


def test_stale_ingest_stops_capping_and_says_why(site):
    site.configure(ingest={"stale_after": "0:01"})
    site.serve().wait_for("capping has stopped, because ingest is stale")
    assert not is_capped(site)


def test_while_postgres_is_down_decisions_go_on_and_every_record_arrives_once():
    with Postgres() as postgres, Site(database=postgres.new_database(), **ENFORCING) as site:
        server = site.learn().pretend_slurm().serve()
        made = [find_marker(site.ask())]
        postgres.stop()
        server.wait_for("cannot use the store")
        made += [find_marker(site.ask()) for _ in range(20)]
        server.stop(signal.SIGKILL)
        server = site.serve()
        made += [find_marker(site.ask()) for _ in range(20)]
        assert all(marker.memory_cap for marker in made)
        assert "cannot use the store" in site.refusal("log")
        assert "this controller only" in site.run("pause").stderr
        assert not is_capped(site)
        postgres.start()
        until(lambda: not any(path.stat().st_size for path in segments(site.state.journal) if path.exists()))
        assert tokens(site)[:-1] == [marker.token for marker in made]


def test_a_first_start_without_postgres_changes_nothing_and_still_keeps_records():
    with Postgres() as postgres, Site(database=postgres.new_database(), **ENFORCING) as site:
        postgres.stop()
        site.pretend_slurm().serve()
        marker = find_marker(site.ask())
        postgres.start()
        assert [(entry["token"], entry["reason"]) for entry in site.json("log")] == [(marker.token, "no_model")]


def test_after_a_kill_in_a_burst_every_changed_job_has_its_record(site):
    server, changed = site.serve(), []

    def burst():
        for _ in range(20_000):
            try:
                changed.append(find_marker(site.ask()).token)
            except (OSError, AttributeError):
                return

    submitter = threading.Thread(target=burst)
    submitter.start()
    until(lambda: len(changed) > 300)
    server.stop(signal.SIGKILL)
    submitter.join()
    (torn := site.state.journal / "0-torn.jsonl").write_text('{"type":"decision","token":"abc')
    site.serve()
    until(lambda: not torn.exists())
    assert set(changed) <= set(tokens(site))


def test_an_unwritable_journal_stops_changes_and_says_so(site):
    server = site.serve()
    site.state.journal.rename(site.directory / "moved")
    site.state.journal.write_text("not a directory")
    shutil.rmtree(site.directory / "moved")
    assert site.ask() == "1 m t  \n"
    server.wait_for("cannot write the journal")
    site.state.journal.unlink()
    assert is_capped(site)


@pytest.mark.root
def test_a_full_disk_stops_changes_and_loses_no_record(site):
    needs("mount", "umount", "dd")
    site.state.journal.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", site.state.journal], check=True)
    try:
        server = site.serve()
        subprocess.run(["dd", "if=/dev/zero", f"of={site.state.journal}/filler", "bs=4k"], capture_output=True)
        markers = [find_marker(site.ask()) for _ in range(30)]
        assert None in markers
        server.wait_for("No space left")
        (site.state.journal / "filler").unlink()
        markers.append(find_marker(site.ask()))
        assert tokens(site) == [marker.token for marker in markers if marker]
    finally:
        subprocess.run(["umount", "--lazy", site.state.journal], check=True)


def test_a_bad_configuration_or_a_corrupt_model_leaves_the_last_good_one(site):
    server = site.serve()
    good = site.config_path.read_text()
    site.config_path.write_text('mode = "enforse"')
    server.send(signal.SIGHUP)
    server.wait_for("keeping the running configuration")
    site.config_path.write_text(good)
    for count, damage in enumerate(
        [lambda text: text[:900], lambda text: text.replace("split_feature=", "x=")], start=1
    ):
        with Store(site.config.database_url).transaction() as connection:
            stored = connection.execute(sa.select(schema.models).where(schema.models.c.version == 1)).one()
            row = dict(zip(schema.models.c.keys(), stored, strict=True))
            connection.execute(
                schema.models.insert().values(row | {"version": count + 1, "time_trees": damage(row["time_trees"])})
            )
            connection.execute(schema.clusters.update().values(model=count + 1))
        server.wait_for("keeping the last good model", count)
    assert is_capped(site)
    assert site.json("log")[0]["model"] == 1
    assert "published model 4" in site.run("train").stdout
    until(lambda: site.status().model == 4)


def test_every_policy_that_was_in_force_can_be_shown_and_compared(site):
    site.reload(site.serve(), memory={"floor": "1G"})
    assert " m1024n " in site.ask()
    old, new = (entry["version"] for entry in site.json("policy", "list"))
    assert site.json("log")[0]["policy"] == new
    assert '-memory.floor = "256M"\n+memory.floor = "1G"' in site.run("policy", "diff", old, new).stdout


def test_bad_and_idle_clients_never_hold_up_a_good_request(site):
    server, idle = site.serve(), []
    for number in range(400):
        idle.append(socket.socket(socket.AF_UNIX))
        idle[-1].connect(str(site.socket))
        if number % 2:
            idle[-1].sendall(b'{"protocol":1,')
    for content in (b"\n", b"\xff\n", b"[" * 20_000 + b"\n", b'{"protocol":2,"id":"a b","user":"x"}\n', b"x" * 32768):
        assert site.exchange(content) == ""
    for fields in ({"cpus": -5}, {"minutes": 10**30}, {"nodes": 2**32}, {"name": 5}, {"id": ""}, {"id": "1" * 65}):
        assert site.ask(**fields) == ""
    assert is_capped(site)
    assert site.ask(name="a\0\n'\xff%s", cpus=2**32 - 1, minutes=2**32 - 1, array="9-1").startswith("1 m t slurmfit:")
    assert site.json("log")[-1]["name"] == "a?\n'\ufffd%s"
    assert "Traceback" not in server.log
    assert "another server" in site.refusal("serve")


def children(daemon):
    lists = Path(f"/proc/{daemon.process.pid}/task").glob("*/children")
    return [int(child) for each in lists for child in each.read_text().split()]


def test_there_is_always_one_background_process(site):
    server = site.serve()
    (watcher,) = children(server)
    os.kill(watcher, signal.SIGKILL)
    assert is_capped(site)
    until(lambda: children(server) not in ([], [watcher]))
    guardian = site.start("guard")
    until(lambda: not children(server))
    site.run("train")
    until(lambda: site.status().model == 2)
    assert not children(server)
    guardian.stop(signal.SIGKILL)
    site.run("forget", "user1")
    until(lambda: not is_capped(site))


def report_harm(site, kind):
    """As the epilog does."""
    marker = find_marker(site.ask())
    with closing(Journal(site.state.journal)) as journal:
        journal.append(Event(marker.token, "7", kind, "", "", time.time(), "user1", marker.family))


@pytest.mark.parametrize("kind", [EventKind.RESCUED, EventKind.RERUN])
def test_harm_that_the_epilog_reports_stops_caps_while_the_store_is_down(site, kind):
    server = site.serve()
    assert is_capped(site)
    with closing(sqlite3.connect(site.state.sqlite)) as connection:
        connection.execute("ALTER TABLE clusters RENAME TO gone")
    server.wait_for("clusters")
    report_harm(site, kind)
    until(lambda: not is_capped(site))


def test_controllers_and_clusters_share_one_postgres(postgres):
    shared = ENFORCING | {"database": postgres.new_database()}
    hungry = (Kind("user1", "align", 4, 8192, 7200, 8000, 7000, 0.005),)
    with Site(**shared) as primary, Site(**shared) as backup, Site(**shared | {"cluster": "south"}) as south:
        primary.learn().pretend_slurm().serve()
        backup.serve()
        south.learn(100, hungry).pretend_slurm("south").serve()
        assert [is_capped(each) for each in (primary, backup, south)] == [True, True, False]
        until(lambda: [len(tokens(each)) for each in (primary, south)] == [2, 1])
        primary.run("pause")
        until(lambda: not is_capped(backup))
        backup.run("resume")
        assert is_capped(backup)
        report_harm(primary, EventKind.RERUN)
        until(lambda: not is_capped(backup))


def test_metrics_pass_promtool_and_cover_the_alerts_and_the_dashboard(site):
    needs("promtool")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    site.configure(metrics_port=port)
    site.serve()
    publish(site.state.load, Load(time.time(), {"main": PartitionLoad(stranded_cpus=7)}))
    site.ask()
    wanted = 'slurmfit_decisions_total{mode="enforce",reason="capped",resource="memory"} 1.0'
    text = until(
        lambda: wanted in (page := urllib.request.urlopen(f"http://127.0.0.1:{port}").read().decode()) and page
    )
    assert 'slurmfit_cpus{partition="main",state="stranded"} 7.0' in text
    publish(site.state.load, Load(time.time() - 600, {"main": PartitionLoad(stranded_cpus=7)}))
    assert b"slurmfit_cpus{" not in urllib.request.urlopen(f"http://127.0.0.1:{port}").read()
    subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)
    deploy = Path(__file__).parents[3] / "deploy/monitoring"
    used = (deploy / "alerts.yml").read_text() + json.dumps(json.loads((deploy / "dashboard.json").read_text()))
    assert {name for name in re.findall(r"slurmfit_\w+", used) if name not in text} == set()
