import numpy as np
import pandas as pd
import pytest
from msgspec import to_builtins

from feature_store.resource import MEMORY, TIME
from feature_store.slurm.nodes import Node
from job_submit.config.loading import parse_config
from job_submit.config.text import by_whole_key
from job_submit.policy.reasons import Reason
from job_submit.replay.scores import Fitted, job_table
from job_submit.replay.tuning import budget_points, budget_range
from job_submit.replay.ways import LOAN, Gains, bookings_of
from job_submit.reports.answer import opening_figures
from job_submit.reports.breakdowns import usage_by
from job_submit.reports.headline import figures
from job_submit.reports.next_steps import next_step, words_for
from job_submit.reports.replay_summary import summarise_replay
from job_submit.reports.sampling import sampling_cost
from job_submit.reports.tables import budget_table
from job_submit.reports.waits import against_control_group
from tests.support.runs import START, run

SETTINGS = parse_config({}).settings


def test_idle_cpus_and_gpus_cover_only_the_jobs_with_figures():
    hour = {"elapsed_s": 3600, "cpus": 4}
    runs = [
        run(user="a", cpu_time_s=3600, gpus=2, gpu_utilisation=0.25, gpu_memory_mib=8000.0, **hour),
        run(user="a", gpus=1, **hour),
        run(user="b", gpus=1, peak_memory_mib=None, **hour),
        run(user="c", cpu_time_s=20_000, gpus=1, gpu_utilisation=0.0, **hour),
        run(user="d", **hour),
    ]
    a, b, c, d = map(usage_by(job_table(Fitted(each, 8192, 7200) for each in runs), "user").get, "abcd")
    assert (a["core_hours"], a["idle_core_hours"], a["idle_cpu_share"]) == (8, 3, 0.75)
    assert (a["gpu_hours"], a["idle_gpu_hours"], a["idle_gpu_share"], a["mean_gpu_memory_mib"]) == (3, 1.5, 0.75, 4000)
    assert {key for key, value in b.items() if value is not None} == {"jobs", "killed_jobs", "core_hours", "gpu_hours"}
    assert (c["idle_core_hours"], c["idle_gpu_share"], c["max_gpu_memory_mib"]) == (0, 1, None)
    assert d["gpu_hours"] is d["idle_gpu_hours"] is None


def waited(waits_s, in_control_group, decided_at=None):
    columns = {"last_start_time": waits_s, "in_control_group": in_control_group, "changed": ~in_control_group}
    return pd.DataFrame(columns).assign(
        submit_time=0,
        sized_late=False,
        in_large_array=False,
        decided_at=range(len(waits_s)) if decided_at is None else decided_at,
    )


def test_the_interval_for_waits_holds_the_true_change_nineteen_times_in_twenty():
    noise, in_control_group = np.random.default_rng(0), np.arange(1000) < 200
    means_s = np.where(in_control_group, 1800, 1200)
    trials = [against_control_group(waited(noise.exponential(means_s), in_control_group)) for _ in range(200)]
    assert 0.92 <= np.mean([abs(waits.change_min + 10) <= waits.margin_min for waits in trials]) <= 0.99


def test_an_arrays_tasks_are_one_piece_of_evidence():
    waits = against_control_group(waited(np.arange(1000), np.arange(1000) < 500, np.arange(1000) // 100))
    assert (waits.changed, waits.control, waits.change_min) == (5, 5, None)


@pytest.mark.parametrize(("count", "verdict"), [(400, "1 min shorter"), (40, "0 min on average")])
def test_a_replay_opens_with_the_waits_of_its_simulated_queue(count, verdict):
    # They come in pairs, of which only one fits the cluster unless both are capped.
    runs = [run(number, submit_time=START + number // 2 * 600, elapsed_s=120) for number in range(count)]
    settings = parse_config({"replay": {"memory": "8G", "cpus": 2, "nodes": 1}}).settings
    summary = summarise_replay("demo", [Fitted(each, 2048, 7200) for each in runs], settings, None)
    freed, waits, *_ = figures(summary.headline, None, settings)
    assert (freed.label, waits.value) == ("Memory that would be freed", verdict)
    assert summary.headline.node_days_freed == pytest.approx(count * 0.75 * 120 / 86400)


def test_where_memory_is_not_the_limit_the_work_to_be_gained_is_an_upper_bound():
    loans = [Fitted(run(number, node_list="n1", partition="main"), 4096, 7200, lent=True) for number in range(9)]
    gains = Gains({}, bookings={LOAN: bookings_of(job_table(loans))})
    summary = summarise_replay("demo", loans, SETTINGS, None, gains, {"n1": Node(8, 32768, ("main",))})
    assert opening_figures(summary, SETTINGS)[0][:2] == ("Work that would be gained", "at most +100%")
    assert (summary.headline.node_mib, summary.headline.waits.size_guessed) == (32768, False)
    assert summarise_replay("demo", loans, SETTINGS, None).headline.waits.size_guessed


def test_without_peaks_the_memory_freed_is_unknown():
    headline = summarise_replay("demo", [Fitted(run(peak_memory_mib=None), 8192, 7200)], SETTINGS, None).headline
    assert headline.gib_hours_freed is headline.node_days_left is None
    assert [figure.value for figure in figures(headline, None, SETTINGS)] == [
        "unknown",
        "0 min on average",
        "0 jobs rerun",
    ]


@pytest.mark.parametrize(("resource", "other"), [(MEMORY, "time"), (TIME, "mem")])
def test_advice_names_a_real_setting_and_never_one_for_the_other_resource(resource, other):
    steps = [next_step(reason, resource) for reason in Reason]
    assert {step.setting for step in steps} - {None} <= set(by_whole_key(to_builtins(SETTINGS, enc_hook=int)))
    assert [step for step in steps if other in step.advice or (step.setting or "") not in step.advice] == []
    assert next_step(Reason.EXCLUSIVE, resource).advice == ""
    assert "another release" in words_for("from_the_future")


def test_sampling_counts_only_runs_that_a_shorter_interval_could_help():
    elapsed_s, trusted = [1, 20, 20, 40, 3600, 3519, 20], [False] * 5 + [True, False]
    cost = sampling_cost(elapsed_s, trusted, [1024] * 6 + [None], 30)
    assert (cost.brief_runs, cost.gib_hours_requested) == (4, pytest.approx(81 / 3600))
    assert cost.share_of_gib_hours == pytest.approx(81 / 7200)
    assert (cost.setting, cost.runs_reached) == ("JobAcctGatherFrequency=task=10", 3)
    assert not cost.fix
    assert sampling_cost(elapsed_s, trusted, [1024] * 7, 1).setting is None


@pytest.mark.parametrize("lend", [False, True])
def test_tune_scores_the_configurations_own_side_and_shows_both(lend):
    configs = budget_range(parse_config({"memory": {"lend": lend}}), None)
    points = budget_points(configs, [[Fitted(run(), 100, 7200, lent=each.settings.memory.lend)] for each in configs])
    assert all(each.settings.assume_rerunnable != each.settings.memory.lend for each in configs)
    assert [point.max_killed for point in points] == [0.0005, 0.001, 0.002, 0.005, 0.01, 0.02]
    assert {(point.lend, point.score.killed, point.other_score.killed) for point in points} == {(lend, not lend, lend)}
    table = budget_table(points)
    row = dict(zip(table.header, table.rows[0], strict=True))
    assert (row["caps: killed"], row["loans: paused"], row["loans: waste cut"]) == ("100.00%", "0.00%", "100.0%")
