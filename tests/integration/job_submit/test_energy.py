"""From the store's runs to the hook, the log and the report."""

import random
import re
import time

import msgspec
import pytest
from msgspec.structs import replace

from feature_store.db.clusters import read_state, write_state
from feature_store.db.decision_log import write_records
from feature_store.db.ingest import refresh_all_features, store_runs
from feature_store.db.run_table import write_runs
from feature_store.db.store import Store
from job_submit.cli.demo.history import generated_limits
from job_submit.config.settings import Settings
from job_submit.reports import live
from job_submit.reports.explanation import explain, explanation_lines
from job_submit.reports.summary import summarise
from job_submit.reports.tables import energy_table
from job_submit.state.directory import publish
from tests.integration.job_submit.test_audit import decided, token
from tests.support.frequencies import COMPUTES, TOP_MHZ, WAITS, accounted_history, at_top, generated_runs
from tests.support.lua import submit
from tests.support.runs import family_of, run
from tests.support.site import Site
from trainer.energy.from_store import learn_frequencies
from trainer.energy.plans import decode_plans

LIMITS = replace(generated_limits(time.time()), task_prolog_installed=True, takes_frequency=True)


def fill(store, history):
    store_runs(store, history, "demo", time.time())
    refresh_all_features(store)
    with store.transaction() as connection:
        write_state(connection, "demo", limits=msgspec.json.encode(LIMITS))


def test_choose_gives_each_family_a_frequency_and_says_where_it_was_unsure(site):
    site.write("train.csv", generated_runs().to_csv(index=False))
    site.write("new.csv", at_top(waits=WAITS, computes=COMPUTES).to_csv(index=False))
    waits, computes = site.json("energy", "choose", "--train", "train.csv", "new.csv")
    assert computes == {"family": "computes", "frequency_mhz": TOP_MHZ, "expected_saving": 0, "expected_slowdown": 0}
    assert waits["frequency_mhz"] == 1600
    assert waits["expected_saving"] > 0.4 > 0.05 > waits["expected_slowdown"] > 0
    unsure = site.run("energy", "choose", "new.csv")
    assert unsure.stdout.count(str(TOP_MHZ)) == 2
    assert "chose the top frequency for 2 of 2 families, because learning needs" in unsure.stderr


def test_it_learns_from_runs_of_any_size_that_had_whole_nodes_and_no_gpus(store):
    history = accounted_history(time.time())
    others = {"shared": {"cpus": 32}, "gpu": {"gpus": 1}, "named": {"frequency_mhz": 0}, "blind": {"cycles": None}}
    history += [
        replace(history[-2], job_id=str(number), name=name, family=family_of("user1", name), **changes)
        for number, (name, changes) in enumerate(others.items())
    ]
    fill(store, history)
    assert learn_frequencies(store, "demo", 0.05, time.time()) == {
        "main": "13 of 26 families save energy below 2400 MHz"
    }
    with store.transaction() as connection:
        plan = decode_plans(read_state(connection, "demo").frequency_plans)["main"][family_of("user1", "waits")]
    assert (plan.frequency_mhz, plan.top_mhz) == (1600, TOP_MHZ)
    assert (plan.expected_saving, plan.expected_slowdown) == pytest.approx((0.46, 0.01), abs=0.01)


def test_the_hook_sets_the_frequency_only_where_it_is_enforced_and_the_log_has_every_choice():
    rules = [{"match": {"account": mode}, "energy": {"mode": mode}} for mode in ("shadow", "enforce")]
    with Site(cluster="demo", mode="enforce", require_guardian=False, time={"cap": False}, rule=rules) as site:
        site.state.create()
        publish(site.state.limits, replace(LIMITS, taken_at=time.time()))
        store = Store(site.config.database_url)
        fill(store, accounted_history(time.time()))
        assert "demo: in partition main, 13 of 26 families save energy" in site.run("train").stdout
        site.run("hook", "install", "etc")
        site.serve()
        inherited = {"SLURM_CPU_FREQ_REQ": "2000000", "SLURMFIT_CPU_FREQ": "2000000"}
        cases = [
            ({}, 1600000, "saves_energy"),
            ({"environment": inherited}, 1600000, "saves_energy"),
            ({"account": "shadow"}, None, "saves_energy"),
            ({"account": "other"}, None, None),
            ({"name": "computes"}, None, "top_frequency"),
            ({"shared": 65534}, None, "shares_nodes"),
            ({"time_limit": 17}, None, "too_slow"),
            ({"cpu_freq_gov": 0x81000000}, None, "own_frequency"),
            ({"script": "#!/bin/sh\nsrun --cpu-freq=high ./waits"}, None, "own_frequency"),
            ({"environment": inherited | {"SLURM_CPU_FREQ_REQ": "High"}}, "High", "own_frequency"),
        ]
        usual = {"name": "waits", "account": "enforce", "shared": 0, "environment": {}}
        jobs = submit(site.directory / "etc/job_submit.lua", *(usual | case[0] for case in cases), version="5.4")
        assert jobs[0]["admin_comment"].endswith(":f1600-120-180")
        assert "CPU frequency 1600 MHz" in jobs[0]["notice"]
        assert ":f1600" not in jobs[2].get("admin_comment", "")
        log = site.json("log")
        found = [(job.get("cpu_freq"), entry["energy_reason"]) for job, entry in zip(jobs, log, strict=True)]
        assert found == [case[1:] for case in cases]
        with store.transaction() as connection:
            enforced, in_shadow = (explain(connection, "demo", log[index]["token"]) for index in (0, 2))
        store.close()
    assert enforced.summary == ["This job was changed: slurmfit lowered its CPU frequency to 1600 MHz."]
    assert (
        in_shadow.summary[1] == "The energy mode is shadow. slurmfit would have lowered its CPU frequency to 1600 MHz."
    )
    evidence = (
        r"CPU frequency: applied 1600 MHz\n.*saves_energy.*\n  Predicted: 46\.\d% less energy, and 1\.\d% more time"
    )
    assert re.search(evidence, "\n".join(explanation_lines(enforced)))


def test_the_report_compares_each_family_with_its_own_control_group(store):
    noise, records, runs = random.Random(0), [], []
    for number in range(1, 201):
        # The large family is seldom in the control group, so plain means would show a loss.
        name, size, lowered = ("large", 100, number % 10 > 1) if number > 100 else ("small", 1, number % 2)
        choice = {"frequency_mhz": 1600, "expected_saving": 0.25} if lowered else {"energy_reason": "control_group"}
        records += decided(number, energy_mode="enforce", **choice)
        size *= noise.lognormvariate(0, 0.05)
        used = {"energy_j": 3.6e6 * size * (0.8 if lowered else 1), "elapsed_s": round(1000 * size * 1.03**lowered)}
        runs.append(run(number, name=name, token=token(number), **used))
    with store.transaction() as connection:
        write_records(connection, records)
        write_runs(connection, runs, "demo", 1)
        jobs = live.read_jobs(connection, [])
    summary = summarise("demo", jobs, Settings(), None)
    energy = summary.energy
    assert (
        (energy.lowered, energy.control)
        == (summary.headline.waits.changed, summary.headline.waits.control)
        == (130, 70)
    )
    assert abs(energy.saving - 0.2) < energy.saving_margin < 0.02
    assert abs(energy.slowdown - 0.03) < energy.slowdown_margin < 0.02
    assert energy.kwh_saved == pytest.approx(0.2 * (50 + 80 * 100), rel=0.1)
    assert f"They saved {energy.saving:.1%} of energy" in energy_table(summary).note
    assert energy_table(summarise("demo", jobs[:20], Settings(), None)).note.endswith("each side needs 30.")
