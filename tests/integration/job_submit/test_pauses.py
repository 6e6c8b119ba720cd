"""Pauses for some jobs only, against the real server, and what `doctor` and `config check` say of a site."""

import json
import re
import signal
import subprocess

import pytest

from feature_store.marker import find_marker
from job_submit.state.pauses import ALL_JOBS, Pause, Selection, known_pauses
from tests.support.postgres import Postgres
from tests.support.site import Site
from tests.support.waiting import until

ENFORCING = {"mode": "enforce", "require_guardian": False, "burst": 100_000, "cluster": "demo"}
ADA, BO, ADA_ON_GPU = Selection(user="ada"), Selection(user="bo"), Selection(user="ada", partition="gpu")


def is_paused(site, **fields):
    token = find_marker(site.ask(**fields)).token
    return next(entry["reason"] for entry in site.json("log") if entry["token"] == token) == "paused"


def is_capped(site, **fields):
    return bool(find_marker(site.ask(**fields)).memory_cap)


def in_force(pause):
    return {each.selection for each in pause.in_force}


def test_a_resume_ends_narrower_pauses_and_beats_older_copies_whatever_the_clock_says():
    paused = Pause().switched([ALL_JOBS, ADA, BO, ADA_ON_GPU], True, 1000)
    resumed = paused.switched([ADA], False, 900)
    assert in_force(resumed) == in_force(resumed.merged(paused)) == in_force(paused.merged(resumed)) == {ALL_JOBS, BO}
    assert in_force(paused.switched([ALL_JOBS], False, 1100)) == set()
    assert in_force(Pause().switched([ADA], True, 1).merged(Pause().switched([BO], True, 2))) == {ADA, BO}


def test_pauses_select_jobs_reach_a_second_controller_and_outlast_the_store():
    with Postgres() as postgres:
        shared = ENFORCING | {"database": postgres.new_database()}
        with Site(**shared) as primary, Site(**shared) as backup:
            primary.learn(200).pretend_slurm().serve()
            server = backup.serve()
            primary.run("pause", "-u", "user1,user2", "-A", "Chem", "-r", "main")
            assert is_paused(primary, account="chem", partition="other,main")
            assert is_capped(primary, account="physics")
            # With no Slurm here, the job cannot be restored, but it is paused first.
            assert "cannot run squeue" in primary.refusal("pause", "-j", "70_3")
            assert [is_capped(primary, job_id=job_id) for job_id in ("70", "70_1", "7")] == [False, False, True]
            until(lambda: not is_capped(backup, job_id="70"))

            postgres.stop()
            server.stop(signal.SIGKILL)
            backup.serve()
            assert not is_capped(backup, account="chem")
            assert "this controller only" in backup.run("pause", "-A", "physics").stderr
            postgres.start()
            lines = backup.run("resume", "-u", "user1").stdout.splitlines()
            assert lines[0] == "resumed, in enforce mode: user user1, account chem, partition main"
            assert len(lines) == 4
            until(lambda: is_capped(primary, account="chem") and not is_capped(primary, account="physics"))

            *findings, last = (
                line
                for line in primary.run("doctor", fails=True).stdout.splitlines()
                if "pause" in line or "fix" in line
            )
            assert "fix: Run `slurmfit resume -u user2 -A chem -r main`." in [line.strip() for line in findings]
            assert sum("paused since" in line for line in findings) == 3
            assert "for one reason: an admin ran slurmfit pause" in last


def test_a_pause_with_an_end_is_listed_with_its_note_and_ends_by_itself():
    with Site(**ENFORCING) as site:
        site.learn(200).pretend_slurm().serve()
        assert "T00:00:00 (thesis)" in site.run("pause", "-A", "chem", "--until", "Friday", "--note", "thesis").stdout
        site.run("pause", "--until", "now+1hour", "--note", "upgrade")
        assert not is_capped(site)
        # On a busy host this end may come before the command has returned.
        site.run("pause", "--until", "now+4", "--note", "upgrade")
        until(lambda: is_capped(site), interval=0.5)
        assert not is_capped(site, account="chem")
        findings = map(json.loads, site.run("doctor", "--json", fails=True).stdout.splitlines())
        (listed,) = [each["found"] for each in findings if each["check"] == "pause"]
        assert re.search(r"account chem, until .* \(thesis\)$", listed)


def test_pauses_made_at_once_are_all_kept(site):
    site.run("pause", "-u", "first")
    commands = [subprocess.Popen(site.command("pause", "-u", user), env=site.environment) for user in "abc"]
    assert [command.wait() for command in commands] == [0, 0, 0]
    assert len(known_pauses(site.state).in_force) == 4
    site.state.pause.unlink()
    assert site.run("resume").stdout.count("resumed") == 4


def test_the_released_pause_file_still_pauses(site):
    site.state.create()
    site.state.pause.write_text('{"paused":true,"at":1700000000.0}')
    assert in_force(known_pauses(site.state)) == {ALL_JOBS}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["restore", "-u", ""], "it is empty"),
        (["pause", "-A", " ,"], "it is empty"),
        (["pause", "-j", "x"], "job id"),
        (["pause", "--until", "yesterday"], "has passed"),
    ],
)
def test_a_selection_that_cannot_be_meant_is_refused(site, arguments, message):
    assert message in site.refusal(*arguments)
    assert not site.state.pause.exists()


def test_config_check_shows_the_rules_and_settings_of_one_job(site):
    rules = [
        {"match": {"partition": "main"}, "mode": "enforce", "memory": {"floor": "1G"}},
        {"match": {"user": "bo"}, "notice": False},
        {"match": {"account": "chem", "name": "vasp*"}, "memory": {"floor": "4G"}},
    ]
    site.pretend_slurm().configure(rule=rules)
    assert "no partition named mian" in site.run("pause", "-r", "mian").stderr
    site.run("pause", "-u", "ada")
    lines = site.run("config", "check", "-u", "ada", "-A", "CHEM", "--name", "vasp_1").stdout.splitlines()
    assert [line[:6] for line in lines if " matches: " in line] == ["rule 1", "rule 3"]
    assert {'mode = "enforce"  # rule 1', 'memory.floor = "4G"  # rule 3', "notice = true"} <= set(lines)
    assert "it would not be changed now, because of the pause for user ada" in lines
    assert "no rule matches" in site.run("config", "check", "-r", "gpu").stdout
