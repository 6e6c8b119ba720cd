import random
import zlib

import numpy as np
import pytest
from msgspec.structs import replace

from feature_store.features.families import hint_logarithms, hint_values, ignored_hints_in, size_hints_in
from feature_store.resource import MEMORY, TIME
from job_submit.server.evidence import pack_evidence, unpack_bases, unpack_evidence
from tests.support.runs import START, run
from trainer.advice.estimates import Estimate
from trainer.advice.size_hints import estimate_from_hints
from trainer.features.size_model import Basis, Method, size_models_key, unpack_models
from trainer.features.sparse_grid import fit_grid, grid_values
from trainer.model.curve import Curve
from trainer.model.forecast import Forecaster
from trainer.training.family_sizes import FamilySizes, no_formulas
from trainer.training.past import Past
from trainer.training.size_fitting import error_of, fit_sizes, safe_error

USUAL = Estimate(likely=1, safe=2, basis=Basis(Method.MODEL, 16))
ASKED_MIB = 65536.0


def solver(number, n=None, cpus=None, noise=0.03, **changes):
    """Neither its time nor its memory is a power of n, and both depend on its CPUs."""
    chance = random.Random(number)
    n, cpus = n or round(10 * 100 ** chance.random()), cpus or chance.choice([1, 2, 4, 8, 16])
    usual = {
        "size_hints": f"n={n}",
        "elapsed_s": round((60 + n**1.5 / cpus / 10 + 3 * cpus) * chance.lognormvariate(0, noise)),
        "peak_memory_mib": (200 * cpus + 10 * n) * chance.lognormvariate(0, noise),
    }
    return run(number, requested_cpus=cpus, requested_memory_mib=ASKED_MIB, **usual | changes)


def timed(seconds_by_hints):
    return [run(at, size_hints=hints, elapsed_s=round(each)) for at, (hints, each) in enumerate(seconds_by_hints)]


def advice(runs, job, resource=TIME, formula=None, usual=USUAL):
    job = run(size_hints=job) if isinstance(job, str) else job
    return estimate_from_hints(resource, formula, job.request, runs[::-1], usual)


def past_of(runs):
    past = Past()
    for each in sorted(runs, key=lambda run: run.end_time):
        past.add(each)
    return past


def forecast(past, job):
    return Forecaster(None).forecast(job.request, past.summaries, START)


RUNS = [solver(number) for number in range(120)]


@pytest.mark.parametrize(("dimensions", "functions"), [(1, 15), (2, 49), (5, 351)])
def test_a_grid_has_the_points_of_level_four_and_follows_a_curved_surface(dimensions, functions):
    points = np.random.default_rng(0).random((300, dimensions))
    values = np.sin(4 * points[:, 0]) + points[:, 0] * points[:, -1]
    coefficients = fit_grid(points[:200], values[:200]).coefficients
    assert len(coefficients) == functions + dimensions
    assert np.abs(grid_values(coefficients, points[200:]) - values[200:]).mean() < 0.02


@pytest.mark.parametrize(("resource", "field"), [(TIME, "elapsed_s"), (MEMORY, "peak_memory_mib")])
def test_a_grid_learns_hints_and_cpus_and_its_errors_foretell_those_of_new_runs(resource, field):
    new, fitting = [solver(number) for number in range(200, 250)], fit_sizes(RUNS[::-1], resource, None)
    held_out, later = (np.mean([abs(error_of(each, fitting)) for each in runs]) for runs in (RUNS, new))
    assert held_out == pytest.approx(later, rel=0.3)
    estimates = [(advice(RUNS, each, resource), getattr(each, field)) for each in new[:20]]
    assert {each.basis for each, _ in estimates} == {(Method.GRID, 120)}
    assert np.mean([abs(each.likely / used - 1) for each, used in estimates]) < 0.06
    assert all(used < each.safe < 2 * used for each, used in estimates)


@pytest.mark.parametrize("count", [5, 20, 200])
def test_the_safe_error_covers_its_share_of_further_runs_however_few_are_known(count):
    samples = np.random.default_rng(0).laplace(size=(2000, count + 1))
    assert 0.97 < np.mean([errors[0] <= safe_error(errors[1:]) for errors in samples]) < 0.998


def test_the_usual_model_stays_where_hints_tell_nothing():
    noise = random.Random(0)
    useless = timed((f"n={noise.randrange(1, 999)}", noise.gauss(500, 20)) for _ in range(100))
    assert advice(useless, "n=50") is USUAL
    assert advice(useless, "n=50", usual=None).likely == pytest.approx(500, rel=0.03)


@pytest.mark.parametrize("factor", [3, 0.5])
@pytest.mark.parametrize("runs_since", [16, 30, 60])
def test_a_program_that_has_changed_is_fitted_from_the_runs_since(factor, runs_since):
    sizes = random.Random(0).choices(range(100, 999), k=100)
    changed = timed((f"n={n}", n * (factor if at >= 100 - runs_since else 1)) for at, n in enumerate(sizes))
    estimate = advice(changed, "n=400")
    assert estimate.safe > estimate.likely == pytest.approx(400 * factor, rel=0.03)


def test_a_right_formula_reaches_beyond_the_largest_input_and_a_wrong_one_is_corrected():
    noise = random.Random(0)
    runs = timed((f"n={n * 1000}", (30 + n * n) * noise.uniform(0.9, 1.1)) for n in noise.sample(range(1, 40), 39))
    right, wrong = advice(runs, "n=200000", formula="n^2"), advice(runs, "n=20000", formula="sqrt n")
    assert (right.basis, right.likely) == ((Method.FORMULA, 39), pytest.approx(40_030, rel=0.05))
    assert (wrong.basis.method, wrong.likely) == (Method.NORMALISED_GRID, pytest.approx(430, rel=0.08))
    assert advice(runs, "n=20000", formula="atoms^2").basis.method is Method.GRID
    assert advice(runs, "m=5", formula="n^2") is USUAL


def test_a_formula_serves_for_a_new_size_when_all_runs_had_one():
    runs = timed([("n=10", 100)] * 5)
    assert advice(runs, "n=30", formula="n^2").likely == pytest.approx(900)
    assert advice(runs, "n=10", formula="n^2") is advice(runs[:4], "n=30", formula="n^2") is USUAL


def test_the_safe_figure_widens_outside_the_range_seen():
    tiny, inside, near, far = (advice(RUNS, solver(0, n, 4)) for n in (1, 500, 1500, 6000))
    assert inside.safe / inside.likely < near.safe / near.likely < far.safe / far.likely
    assert far.safe > solver(0, 6000, 4).elapsed_s
    assert tiny.safe >= solver(0, 10, 4).elapsed_s
    assert advice(RUNS, solver(0, 20, 64), MEMORY).safe > solver(0, 20, 64).peak_memory_mib
    assert advice(RUNS, "n=999999999999999e99") is None
    assert solver(0, 10, 4).elapsed_s < advice(RUNS, solver(0, 0.001, 4), formula="n").safe < inside.safe


def test_a_new_mix_of_sizes_that_always_varied_together_is_outside_the_range():
    sizes = random.Random(0).choices(range(10, 100), k=60)
    runs = timed((f"rows={n},width={n}", 100 + n * n) for n in sizes)
    assert advice(runs, "rows=50,width=50").safe < 1.3 * 2600
    assert advice(runs, "rows=90,width=15").safe > 100 + 90 * 90


def test_repeats_of_a_few_sizes_do_not_vouch_for_the_sizes_between():
    runs = timed([("n=10", 100), ("n=30", 900), ("n=100", 1000)] * 20)
    seen, between = advice(runs, "n=30"), advice(runs, "n=15")
    assert 900 < seen.safe < 1100
    assert between.safe > 2 * between.likely


def test_hints_may_be_zero_negative_tiny_or_constant():
    hints = size_hints_in("size.shift=-3 size.tol=1e-06 size.n=2e+06 size.flag=0")
    assert hint_values(hints) == {"flag": 0, "n": 2e6, "shift": -3, "tol": 1e-6}
    assert list(hint_logarithms(hints)) == ["n", "tol"]
    chance = random.Random(0)
    cases = [(chance.randint(0, 1), chance.randint(-4, 4)) for _ in range(60)]
    runs = timed((f"flag={flag},shift={shift},n=7", 600 * (1 + flag) + 100 * shift) for flag, shift in cases)
    assert advice(runs, "flag=0,shift=-3,n=7").likely == pytest.approx(300, rel=0.03)
    assert advice(runs, "flag=0,shift=-3,n=14").safe > 600
    assert advice(runs, "flag=0,shift=-3,n=0") is USUAL


def test_hints_that_are_left_out_are_named():
    odd = ["size.solver=cg", "size.N=5", "size.n=", "size.n=nan", "size.n=1e999", "size.n=" + "9" * 16]
    nine = [f"size.{name}=1" for name in "abcdefghi"]
    assert ignored_hints_in(" ".join(["my-size.x=y", *odd, *nine])) == [*odd, "size.i=1"]


def test_runs_of_no_time_at_all_give_a_second():
    runs = timed((f"n={n}", n * n // 1000) for n in random.Random(0).sample(range(1, 200), 80))
    assert advice(runs, "n=5").likely == pytest.approx(1, abs=0.2)


def test_only_whole_and_measured_runs_with_the_same_names_are_fitted():
    spoilt = [
        *(solver(number, state="FAILED", elapsed_s=1, peak_memory_mib=1.0) for number in range(200, 220)),
        *(solver(number, state="CANCELLED", elapsed_s=1, peak_memory_mib=1.0) for number in range(220, 240)),
        *(solver(number, size_hints="n=50,depth=3") for number in range(240, 260)),
    ]
    unmeasured = [solver(number, peak_memory_mib=1.0, peak_trusted=False) for number in range(260, 270)]
    job = solver(0, 300, 4)
    assert advice(RUNS + spoilt, job).likely == advice(RUNS, job).likely
    assert advice(RUNS + spoilt + unmeasured, job, MEMORY).likely == advice(RUNS, job, MEMORY).likely


def test_a_run_that_was_just_killed_raises_the_safe_figure_and_the_caps_evidence():
    job = solver(120, 300, 4)
    runs = [*RUNS, replace(job, state="OUT_OF_MEMORY", killed_at_mib=8000.0)]
    assert advice(RUNS, job, MEMORY).safe < 5000 < 1.5 * 8000 < advice(runs, job, MEMORY).safe
    assert forecast(past_of(runs), job).past[MEMORY].family_max * ASKED_MIB == pytest.approx(8000, rel=0.01)


def test_the_chance_of_outgrowing_the_request_comes_from_the_errors():
    chances = [advice(RUNS, solver(0, 900, 1, time_limit_s=limit)).chance_short for limit in (600, 2750, 7200)]
    assert chances[0] == 1 > chances[1] > chances[2] == 0


@pytest.mark.parametrize(("n", "cpus", "nodes"), [(20, 16, 1), (20, 1, 1), (800, 2, 1), (800, 8, 2)])
def test_caps_see_past_runs_restated_by_the_grid(n, cpus, nodes):
    runs, job = [replace(each, nodes=nodes) for each in RUNS], solver(0, n, cpus, noise=0, nodes=nodes)
    expected = forecast(past_of(runs), job)
    assert 0.97 < expected.past[MEMORY].family_max * ASKED_MIB / job.peak_memory_mib < 1.25
    assert 1 < expected.past[TIME].family_max * 7200 / job.elapsed_s < 1.25
    assert [basis.method for basis in expected.bases] == [Method.GRID] * 2


def test_caps_pass_over_a_model_that_has_not_seen_the_latest_run():
    old, new, key = past_of(RUNS[:-1]), past_of(RUNS), size_models_key(RUNS[0].family)
    expected = Forecaster(None).forecast(
        RUNS[0].request, lambda keys: (old if keys == (key,) else new).summaries(keys), START
    )
    assert expected.bases == [(Method.MODEL, 16)] * 2


def test_a_familys_models_depend_on_its_runs_and_not_on_when_they_were_asked_for():
    often, once = FamilySizes(no_formulas), FamilySizes(no_formulas)
    for each in RUNS[:45]:
        often.add(each)
        once.add(each)
        assert len(unpack_models(often.packed())) <= 2 * (int(each.job_id) >= 4)
    assert often.packed() == once.packed()
    assert [each.model.basis.runs for each in unpack_models(once.packed())] == [41, 41]


def test_a_familys_record_is_bounded_whatever_its_runs_and_names():
    sizes = FamilySizes(no_formulas)
    for number in range(1500):
        each = solver(number)
        sizes.add(replace(each, size_hints=each.size_hints.replace("n", "abcdef"[number % 6])))
    models = [each.model for each in unpack_models(sizes.packed())]
    assert (len({each.names for each in models}), {each.basis.runs for each in models}) == (4, {83, 84})


def test_the_evidence_keeps_each_basis_beside_the_forecast():
    past, curves = past_of(RUNS), [Curve(np.ones(24, np.float32), np.zeros(24, np.float32))] * 2
    # The last is laid out as older evidence is.
    for job, bases in ((RUNS[0], [(Method.GRID, 97)] * 2), (run(), [(Method.MODEL, 16)] * 2), (run(), [])):
        expected = replace(forecast(past, job), curves=curves)
        expected = expected if bases else replace(expected, bases=[])
        stored = zlib.compress(pack_evidence(expected))
        assert unpack_bases(stored) == bases
        np.testing.assert_array_equal(unpack_evidence(stored)[1], expected.inputs)
