from math import nan
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from feature_store.marker import FREQUENCY_NOTE, LowerFrequency, Marker, find_marker
from feature_store.original_request import with_original_request
from feature_store.slurm import commands as slurm
from feature_store.slurm.limits import Allowance
from job_submit.cli.demo.history import generated_limits
from job_submit.config.loading import parse_config
from job_submit.guardian.monitor import QueueMonitor
from job_submit.guardian.remedies import Remedy, restoration
from job_submit.policy.choice import Policy, Site
from job_submit.policy.frequency import decide_frequency
from tests.support.exports import read
from tests.support.runs import run
from tests.unit.job_submit.test_decide import NO_LIMITS, PAST, REQUEST, SHORT, TERMS, forecast
from tests.unit.job_submit.test_remedies import MARKER, RUNNING
from trainer.energy.plans import FrequencyPlan

PLAN = FrequencyPlan(frequency_mhz=1600, top_mhz=2400, expected_saving=0.3, expected_slowdown=0.01, max_slowdown=0.05)
LOWER = LowerFrequency(mhz=1600, own_minutes=120, longest_minutes=180)
SLOWED = replace(RUNNING, minutes=120, marker=Marker(MARKER.token, 1, frequency=LOWER))


def decided(traits=(), request=None, past=PAST, plan=PLAN, site=None, settings=None, **of_policy):
    values = parse_config({"mode": "enforce", "energy": {"mode": "enforce"}} | (settings or {})).settings
    policy = Policy(settings=values, site=Site(**site or {}), terms=TERMS, **{"allowance": NO_LIMITS} | of_policy)
    job = replace(REQUEST, **{"traits": {"exclusive", *traits}} | (request or {}))
    return decide_frequency(job, forecast(time_past=past), replace(policy, frequency_plan=plan))


def test_a_job_gets_its_familys_frequency_and_the_time_that_the_clock_can_cost():
    assert (decided().reason, decided().lower) == ("saves_energy", LOWER)
    assert decided(site={"guardian_alive": False, "task_prolog_installed": False}, settings={"mode": "shadow"}).lower


@pytest.mark.parametrize(
    ("reason", "situation"),
    [
        ("shares_nodes", {"request": {"traits": set()}}),
        *((trait, {"traits": [trait]}) for trait in ("own_frequency", "opt_out", "signal", "deadline")),
        ("interactive", {"traits": ["interactive"], "settings": {"exempt": {"interactive": False}}}),
        ("own_time_min", {"request": {"time_min_s": 600}}),
        ("no_request", {"request": {"time_limit_s": None}}),
        ("top_frequency", {"plan": None}),
        ("top_frequency", {"settings": {"energy": {"mode": "enforce", "max_slowdown": 0.02}}}),
        *(("too_slow", {"past": past}) for past in (SHORT, *(replace(PAST, family_max=most) for most in (0.96, nan)))),
        ("no_room_to_extend", {"allowance": Allowance(max_time_s=179 * 60)}),
        ("over_site_limit", {"allowance": Allowance(max_time_s=60)}),
        ("time_quota", {"allowance": Allowance(has_time_quota=True)}),
        ("maintenance", {"site": {"reservation_in_s": 3.5 * 3600}}),
        ("paused", {"site": {"paused": True}}),
        ("cannot_set_frequency", {"site": {"takes_frequency": False}}),
        ("no_task_prolog", {"site": {"task_prolog_installed": False}, "settings": {"require_guardian": False}}),
        ("no_guardian", {"site": {"guardian_alive": False}}),
        ("control_group", {"in_control_group": True}),
    ],
)
def test_a_job_keeps_its_frequency(reason, situation):
    assert (decided(**situation).reason, decided(**situation).lower) == (reason, None)


def test_the_energy_mode_is_off_by_default_and_goes_no_further_than_the_mode():
    assert parse_config({"mode": "enforce"}).settings.energy_mode == "off"
    for mode in ("off", "shadow", "enforce"):
        assert parse_config({"mode": mode, "energy": {"mode": "enforce"}}).settings.energy_mode == mode


def test_a_waiting_job_loses_its_frequency_once_and_a_running_one_gets_time():
    waiting = replace(SLOWED, state="PENDING", comment="n=5")
    remedy = restoration(waiting, None)
    assert remedy.fields == {"Comment": f"n=5 ({FREQUENCY_NOTE})"}
    assert not any(restoration(replace(job, comment=remedy.comment), None) for job in (waiting, SLOWED))
    assert len(restoration(replace(waiting, comment="é" * 512), None).comment.encode()) <= 1024
    capped = replace(RUNNING, marker=replace(MARKER, frequency=LOWER))
    assert restoration(SLOWED, None) == restoration(capped, None) == Remedy(180)
    assert not any(restoration(replace(SLOWED, minutes=minutes), None) for minutes in (90, 150, 180))


def test_the_time_for_a_frequency_stays_within_the_sites_limit():
    lower = LowerFrequency(mhz=1600, own_minutes=2000, longest_minutes=3000)
    job = replace(SLOWED, minutes=2000, marker=replace(SLOWED.marker, frequency=lower))
    assert restoration(job, generated_limits(0)) == Remedy(2880)


class Recorded(list):
    append_with_no_space = list.append


def test_the_guardian_extends_a_slowed_job_near_its_own_limit_and_restores_one_near_maintenance(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "update_job", update := Mock())
    monitor = QueueMonitor(parse_config({"state_dir": str(tmp_path)}), journal := Recorded())
    for used_s, minutes in ((6000, 120), (7100, 120), (10_700, 180)):
        monitor.extend([replace(SLOWED, used_s=used_s, minutes=minutes)], None)
    update.assert_called_once_with("9", TimeLimit=180)
    now = journal[0].time
    for start_in_s in (4 * 3600, 3 * 3600):
        monitor.restore_pending([replace(SLOWED, state="PENDING")], None, {now + start_in_s: {"main"}}, set())
    assert [event.detail for event in journal] == [
        "time limit 03:00:00, because it runs at a lower CPU frequency",
        "no lower CPU frequency, because a reservation is near",
    ]


def test_the_marker_gives_an_extended_run_its_owners_limit_back():
    marker = find_marker(f"site {SLOWED.marker} words")
    assert marker == SLOWED.marker
    limits_s = [
        with_original_request(run(time_limit_s=60 * minutes), marker).time_limit_s for minutes in (60, 180, 200)
    ]
    assert limits_s == [3600, 7200, 12_000]


@pytest.mark.parametrize(
    ("cells", "mhz"),
    [
        (["1.65G", "1650000"], 1650),
        (["800M"], 800),
        (["Unknown"], None),
        ([], None),
        (["Low"], 0),
        (["1.65G", "Unknown"], 0),
    ],
)
def test_a_runs_frequency_is_what_its_steps_asked_for(cells, mhz):
    steps = [("", "Unknown"), (".batch", "0"), *((f".{number}", cell) for number, cell in enumerate(cells))]
    rows = [f"1{step}|ada|COMPLETED|2026-01-01T00:00:00|60|{cell}\n" for step, cell in steps]
    (found,) = read("".join(["JobID|User|State|Start|ElapsedRaw|ReqCPUFreqMax\n", *rows])).runs
    assert found.frequency_mhz == mhz
