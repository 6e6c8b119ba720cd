import json
import os
from datetime import datetime
from math import log
from pathlib import Path

import pytest

from feature_store.errors import SlurmfitError
from job_submit.advice.gpus import gpu_advice
from job_submit.advice.sbatch import request_of
from job_submit.cli.filters import parse_moment
from job_submit.reports.sbatch_lines import sbatch_lines
from tests.support.runs import run
from trainer.advice.complexity import log_work, parse_complexity
from trainer.advice.features import OF_USER, features_of
from trainer.training.examples import examples_of

SCRIPT = "#!/bin/bash\n#SBATCH -J 'my job' --mem 4G  # plenty\n\n"
SCRIPT += "#SBATCH -t1-0 -N 2-4\n#SBATCH --ntasks-per-node=3\nrun\n#SBATCH -c 9\n"


@pytest.fixture(autouse=True)
def host_without_slurm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in [name for name in os.environ if name.startswith(("SBATCH_", "SLURM_"))]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("data/sbatch/*.sbatch")), ids=lambda path: path.stem
)
def test_each_kind_of_script_gives_what_sbatch_makes_of_it(path, monkeypatch):
    expected = json.loads(path.with_suffix(".expected.json").read_text())
    for name, value in expected.get("env", {}).items():
        monkeypatch.setenv(name, value)
    if "refuse" in expected:
        with pytest.raises(SlurmfitError, match=expected["refuse"]):
            request_of([str(path)])
    else:
        wanted = {"name": expected["name"], "cpus": expected.get("requested_cpus", 1), **expected.get("request", {})}
        assert wanted.items() <= request_of([str(path)]).items()


def test_sruns_words_end_in_a_command(monkeypatch):
    monkeypatch.setenv("SLURM_TIMELIMIT", "9")
    words = ["-lK1", "--mpi", "pmix", "-n4", "--x11=all", "--pty", "/bin/solve", "-n", "9"]
    assert request_of(words, of_srun=True) == {"name": "solve", "tasks": 4, "cpus": 4, "minutes": 9}


@pytest.mark.parametrize("content", [SCRIPT, "\ufeff" + SCRIPT.replace("\n", "\r\n")])
def test_a_script_is_read_as_sbatch_reads_it_and_flags_win(tmp_path, content):
    (path := tmp_path / "job.sh").write_text(content, newline="")
    fields = {"name": "my job", "script_path": "job.sh", "nodes": 2, "tasks": 6, "cpus": 6, "minutes": 1440}
    assert request_of([str(path)]) == fields | {"mib_per_node": 4096}
    flags = ["--predict-time", "-Hvc2", "--mem=1G", "-o", "out", str(path), "-t", "5"]
    assert request_of(flags) == fields | {"cpus": 12, "mib_per_node": 1024}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to predict"),
        (["--mem=lots"], "--mem=lots"),
        (["-t"], "needs a value"),
        (["-n1", ":", "-n2"], "heterogeneous"),
        ([__file__], "not a batch script"),
    ],
)
def test_bad_flags_are_named(words, message):
    with pytest.raises(SlurmfitError, match=message):
        request_of(words)


@pytest.mark.parametrize(
    ("words", "requested", "lines"),
    [
        ("--gres=ssd:1,gpu:a100:4", 4, ["#SBATCH --gres=gpu:a100:2"]),
        ("-G a100:8", 8, ["#SBATCH --gpus=a100:2"]),
        ("--gres=gpu", 1, []),
        ("--gpus-per-node=3", 3, []),
        ("--gpus-per-node=4 -N2", 8, []),
        ("--gpus-per-task=2 -n3", 6, []),
        ("--gres=gpumem:4G", 4, []),
    ],
)
def test_fewer_gpus_are_suggested_in_the_form_that_the_job_used(words, requested, lines):
    fields = request_of(words.split())
    family = [run(gpus=4, gpu_utilisation=0.3), run(gpus=4), run(gpus=4, gpu_utilisation=1, state="FAILED")]
    advice = gpu_advice(fields.get("gpu_option", ""), fields.get("nodes", 1), fields["tasks"], family)
    assert advice == (requested, min(1.2, requested), None, lines)


def test_suggested_lines_round_up():
    assert sbatch_lines(4200, 1250) == ["#SBATCH --mem=5G", "#SBATCH --time=00:25:00"]


@pytest.mark.parametrize(
    ("formula", "value"),
    [("n log n / cpus", 100 * log(100) / 4), ("n^1.5 * sqrt(cpus)", 2000), ("log(n)^2", log(100) ** 2)],
)
def test_complexity_formulas(formula, value):
    assert log_work(parse_complexity(formula), {"n": 100, "cpus": 4}) == pytest.approx(log(value))


@pytest.mark.parametrize("formula", ["", "n + 1", "/ n", "n ** 2", "os.system('x')", "n " * 200])
def test_anything_else_is_refused(formula):
    with pytest.raises(ValueError, match="write names"):
        parse_complexity(formula)


def test_habits_come_from_the_users_finished_jobs():
    runs = [
        run(1, elapsed_s=720, cpus=2),
        run(2, elapsed_s=2160, cpus=4, state="FAILED"),
        run(3, elapsed_s=9000),
        run(4),
    ]
    features = features_of(next(each.situation for each in examples_of(runs) if each.run == runs[-1]))
    assert [features[each.__name__] for each in OF_USER[:5]] == pytest.approx([0.2, 0.5, 3, 1440, 7200])


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2026-01-02T08:30", "2026-01-02T08:30"),
        ("now-2days", "2026-03-08T12:00"),
        ("today", "2026-03-10T00:00"),
        ("08:15", "2026-03-10T08:15"),
        ("01/02/25-09:00", "2025-01-02T09:00"),
        ("0102", "2026-01-02T00:00"),
    ],
)
def test_times_are_spelt_as_for_sacct(text, moment):
    assert parse_moment(text, datetime(2026, 3, 10, 12)) == datetime.fromisoformat(moment)
