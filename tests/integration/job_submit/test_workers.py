import os
import pty
import re
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from feature_store.errors import SlurmfitError
from job_submit.cli.demo.history import Kind
from job_submit.config.loading import parse_config
from job_submit.replay.playback import replay
from job_submit.replay.workers import LARGE_STAGE, Workers
from tests.support.history import generated_export
from tests.support.runs import START, generated_runs


def test_decisions_do_not_depend_on_the_number_of_workers_although_users_share_a_program():
    kinds = [Kind(f"user{n}", "align", 4, 65536, 36000, 6000, 3000, 0.3) for n in range(4)]
    runs = [each for each in generated_runs(500, kinds) if each.user != "user3" or int(each.job_id) % 500 > 400]
    configs, shown = [parse_config({}), parse_config({"assume_rerunnable": True, "memory": {"lend": False}})], {}

    @contextmanager
    def progress(label, total):
        steps = []
        yield steps.append
        shown[label] = sum(steps) / total

    alone, together = (list(map(list, replay(runs, configs, Workers(size, progress=progress)))) for size in (1, 2))
    assert alone == together
    assert shown == dict.fromkeys(("Describing jobs", "Training", "Forecasting", "Deciding"), 1)
    unshared = replay([replace(each, program=0) for each in runs], configs[:1])[0]
    assert [job.memory_mib for job in unshared] != [job.memory_mib for job in alone[0]]


def test_a_task_whose_process_dies_is_run_again_but_not_for_ever(tmp_path):
    def work(task, _):
        if task == "always" or (task == "once" and not (tmp_path / task).exists()):
            (tmp_path / task).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return task.upper()

    assert Workers(2).map("", 0, work, ["a", "once", "b"]) == ["A", "ONCE", "B"]
    with pytest.raises(SlurmfitError, match=r"failed 3 times.*Try fewer --workers"):
        Workers(2).map("", 0, work, ["a", "always"])


def test_small_stages_share_their_workers_and_a_large_one_ends_them():
    def process_id(total):
        (found,) = Workers(2).map("", total, lambda *_: os.getpid(), [None])
        return found

    assert Path(f"/proc/{process_id(LARGE_STAGE - 1)}").exists()
    assert not Path(f"/proc/{process_id(LARGE_STAGE)}").exists()
    assert Workers(2).map("", 0, lambda task, _: task.upper(), ["a", "b"]) == ["A", "B"]


def test_an_interrupted_replay_has_shown_progress_and_leaves_files_as_they_were(site, tmp_path):
    site.write("history.psv", generated_export(3000, START))
    decisions, (screen, terminal) = site.write("decisions.csv", "earlier"), pty.openpty()
    before = set(site.directory.iterdir())
    command = site.command("replay", "history.psv", "--workers", 2, "--decisions", decisions, "--html", "page.html")
    environment = site.environment | {"TMPDIR": str(tmp_path), "TERM": "xterm"}
    with subprocess.Popen(command, cwd=site.directory, env=environment, stderr=terminal) as process:
        os.close(terminal)
        shown, is_stopped = b"", False
        # Reading fails once the command and its workers have ended.
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as output:
            while more := output.read(2**16):
                shown += more
                if not is_stopped and re.search(rb"Describing jobs[^\r]*\d%", shown) and any(tmp_path.rglob("*.done")):
                    is_stopped = True
                    process.terminate()
    assert (process.returncode, decisions.read_text()) == (130, "earlier")
    assert (set(site.directory.iterdir()), list(tmp_path.iterdir())) == (before, [])


def test_on_slurm_needs_slurm(site):
    site.write("history.psv", generated_export(30, START))
    assert "Run it on a login node" in site.refusal("replay", "history.psv", "--on-slurm")
    assert not list(site.directory.glob("slurmfit-replay-*"))
