import pytest

from feature_store.readers.parquet import write_parquet
from feature_store.units import HOUR, MINUTE
from job_submit.cli.demo.history import KINDS, Kind
from tests.support.runs import run
from tests.support.site import Site

ALIGN = KINDS[0]
# Their requests are like those that align is changed to, and are too small.
FAILING = (
    Kind("user1", "merge", 4, 400, 2 * HOUR, 700, 10 * MINUTE, 0.1),
    Kind("user2", "index", 4, 400, 5 * MINUTE, 650, 2 * MINUTE, 0.1),
    Kind("user3", "count", 4, 8192, 5 * MINUTE, 3000, HOUR, 0.1),
)
HISTORIES = {"alone": (1500, (ALIGN,)), "among_failing_families": (3000, (ALIGN,) * 8 + KINDS[1:] + FAILING)}


@pytest.fixture(scope="module", params=HISTORIES)
def trained(request):
    with Site() as site:
        yield site.learn(*HISTORIES[request.param])


def predicted(site, flags):
    return site.json("predict", "--user", "user1", "-J", "align", "-c4", *flags.split())[0]


@pytest.mark.parametrize("flags", ["--mem=400M -t120", "-t120", "--mem=8G", "--mem=300M -t5 -c3"])
def test_a_changed_request_does_not_change_what_a_steady_family_is_expected_to_use(trained, flags):
    advice = predicted(trained, flags)
    assert advice["likely_memory_mib"] == pytest.approx(200, rel=0.1)
    assert 200 < advice["safe_memory_mib"] < 400
    assert advice["likely_time_s"] == pytest.approx(70, rel=0.2)
    assert 70 < advice["safe_time_s"] <= 5 * MINUTE
    assert advice["failure_chance"] < 0.1


def test_a_request_below_its_use_is_expected_to_fail(trained):
    advice = predicted(trained, "--mem=50M -t1")
    assert (advice["likely_memory_mib"], advice["likely_time_s"]) == pytest.approx((200, 70), rel=0.1)
    assert advice["failure_chance"] > 0.8


def test_idle_gpus_are_advised_on_and_unmeasured_ones_are_unknown(site):
    used = {"gpu_utilisation": 0.2, "gpu_memory_mib": 3072.0}
    runs = [run(n, gpus=4, name="train", **used) if n % 2 else run(n, gpus=1, name="render") for n in range(60)]
    write_parquet(runs, site.directory / "runs.parquet")
    site.run("ingest", "runs.parquet")
    site.run("train")
    assert [job["gpu_utilisation"] for job in site.json("jobs")[:2]] == [None, 0.2]
    lines = site.run("predict", "--user", "user1", "-J", "train", "--gres=gpu:a100:4").stdout.splitlines()
    assert {"  GPUs kept busy: at most 0.8 of 4", "  GPU memory in all: at most 3G"} < set(lines)
    assert lines[-1] == "#SBATCH --gres=gpu:a100:1"
    advice = predicted(site, "-J render -G2")
    assert (advice["requested_gpus"], advice["used_gpus"], advice["gpu_memory_mib"]) == (2, None, None)
    assert "gpu" not in str(advice["sbatch"])
