import pandas as pd
import pytest

from feature_store.errors import SlurmfitError
from tests.support.frequencies import COMPUTES, TOP_MHZ, WAITS, at_top, generated_runs, measured
from trainer.energy.choice import FrequencyChoice, choose_frequencies
from trainer.energy.measurements import read_measurements

TOP = FrequencyChoice(frequency_mhz=TOP_MHZ)
PLAIN = "family,frequency_mhz,seconds,joules,cpu_busy\nfft-4,2400,10.5,3000,0.5\nfft-4,2000,11,2500,\n"


def test_only_a_program_that_waits_gets_a_lower_frequency():
    choices = choose_frequencies(generated_runs(), at_top(waits=WAITS, computes=COMPUTES, between=0.6), 0.05)
    top, lowest = measured(WAITS, TOP_MHZ), measured(WAITS, 1600)
    assert choices["waits"].frequency_mhz == 1600
    assert choices["waits"].expected_saving == pytest.approx(1 - lowest["joules"] / top["joules"], abs=0.01)
    assert choices["waits"].expected_slowdown == pytest.approx(lowest["seconds"] / top["seconds"] - 1, abs=0.005)
    assert choices["computes"] == choices["between"] == TOP


@pytest.mark.parametrize(("max_slowdown", "mhz"), [(0, TOP_MHZ), (0.15, 2000), (0.4, 1600)])
def test_the_frequency_follows_the_slowdown_that_is_allowed(max_slowdown, mhz):
    assert choose_frequencies(generated_runs(), at_top(job=0.6), max_slowdown)["job"].frequency_mhz == mhz


def test_the_top_stays_where_a_longer_run_costs_more_than_the_clock_saves():
    runs = generated_runs(fixed_watts=2000, shares=(COMPUTES, 0.6))
    assert set(choose_frequencies(runs, runs, 1).values()) == {TOP}


def test_the_top_stays_where_counters_do_not_tell_programs_apart():
    runs = generated_runs(shares=(WAITS, WAITS, WAITS, WAITS, 0.4)).assign(cycles_per_instruction=2)
    assert choose_frequencies(runs, at_top(job=WAITS).assign(cycles_per_instruction=2), 0.05) == {"job": TOP}


def test_a_family_is_not_given_a_frequency_that_slowed_it():
    own = pd.DataFrame([{"family": "job", "program": "job"} | measured(0.11, 1600)])
    runs = pd.concat([generated_runs(programs=45), at_top(job=WAITS), own], ignore_index=True)
    assert choose_frequencies(runs, at_top(job=WAITS), 0.05)["job"].frequency_mhz == 2000


JOB = at_top(job=WAITS)
DOUBTS = {
    "learning needs": (generated_runs(programs=12), JOB),
    "have no counters": (generated_runs().drop(columns="cycles_per_instruction"), JOB),
    "lack the cycles_per_instruction": (generated_runs(), JOB.drop(columns="cycles_per_instruction")),
    "are missing": (generated_runs(), JOB.assign(cycles_per_instruction=float("nan"))),
    "unlike any seen": (generated_runs(), JOB.assign(joules=JOB.joules * 5)),
    "no higher than 2000": (generated_runs().query("frequency_mhz < 2400"), JOB),
    "no run at 2400": (generated_runs(), JOB.assign(frequency_mhz=2000)),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_when_unsure_it_chooses_the_top_and_says_why(doubt):
    choice = choose_frequencies(*DOUBTS[doubt], 0.05)["job"]
    assert (choice.frequency_mhz, choice.expected_saving, choice.expected_slowdown) == (TOP_MHZ, 0, 0)
    assert doubt in choice.doubt


def read(tmp_path, text):
    (tmp_path / "runs.csv").write_bytes(text.encode())
    return read_measurements(tmp_path / "runs.csv")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        "Runs of May\n\n" + PLAIN.replace(",", " ; ") + ";;;;\n",
        PLAIN.replace("\n", ",checked on 3 May\n").replace("checked on 3 May", "remarks", 1),
        'CPU busy,Joules,Seconds,Frequency (MHz),Family\n0.5,3e3,10.5,2400.0,"fft-4"\nNA,2500,11,2000,fft-4',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    runs = read(tmp_path, text)
    assert runs.equals(read(tmp_path, PLAIN))
    assert runs.iloc[0].tolist() == ["fft-4", "fft", 2400, 10.5, 3000, 0.5]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("family", "name", "no column family"),
        (PLAIN.partition("\n")[0], "", "no header"),
        ("joules", "watts", "no column joules"),
        ("cpu_busy", "Seconds", "two columns named seconds"),
        ("10.5", "10,5", "line 2 has 6 cells"),
        ("10.5", "0", "line 2 has seconds '0'"),
        ("2500,", "2500,high", "line 3 has cpu_busy 'high'"),
        ("2000", "2000000", "line 3 has frequency_mhz 2e.06.*Give it in MHz"),
        ("fft-4", "", "line 2 has no family"),
        (PLAIN.partition("\n")[2], "", "no runs"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, old, new, problem):
    with pytest.raises(SlurmfitError, match=f"runs.csv: .*{problem}"):
        read(tmp_path, PLAIN.replace(old, new))
