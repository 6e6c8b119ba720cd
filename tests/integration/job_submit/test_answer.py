"""The replay's opening answer, from an export and saved output of `scontrol show nodes`."""

import pytest

from job_submit.cli.demo.history import HEADER
from tests.support.site import Site

START = 1_750_000_000
NODES = [
    f"NodeName={name} Arch=x86_64\n   CPUAlloc=0 CPUTot=16\n   RealMemory=32768 AllocMem=0\n   Partitions=main\n"
    for name in ("n1", "n2")
]


@pytest.fixture(scope="module")
def site():
    """Each node runs four jobs of an hour at a time, which ask for 8G and use 1G. Each has waited for an hour."""
    rows = [f"{HEADER}|NodeList"]
    for number in range(320):
        start, node = START + 3600 * (number // 8), f"n{1 + number % 2}"
        times = f"COMPLETED|{start - 3600}|{start}|{start + 3600}|3600"
        rows.append(f"{number + 1}|ada|proj|main|{times}|120|1|1||8192M||50:00|align|{node}")
        rows.append(f"{number + 1}.batch||proj||{times}||1|1|1||1024M|50:00|batch|{node}")
    with Site(assume_rerunnable=False) as site:
        site.write("history.psv", rows), site.write("nodes.txt", NODES)
        yield site


def test_a_replay_opens_with_the_answer_and_its_figures(site):
    text = " ".join(site.run("replay", "history.psv", "--nodes", "nodes.txt", "--html", "page.html").stdout.split())
    answer = (
        "Memory is what holds this cluster back: it stranded 936 core-hours while jobs waited, and loans would give"
    )
    assert f"{answer} 300% more work in busy periods, which is worth 6 more nodes." in text[:300]
    assert "guess" not in text
    assert answer in (site.directory / "page.html").read_text()


def test_another_clusters_nodes_are_not_used(site):
    site.write("other.txt", [line.replace("=n", "=other") for line in NODES])
    result = site.run("replay", "history.psv", "--nodes", "other.txt", "--json")
    assert "--nodes has none of the nodes" in result.stderr
    assert '"guessed_nodes":2' in result.stdout.replace(" ", "")
    assert "no line that starts with NodeName=" in site.refusal("replay", "history.psv", "--nodes", "history.psv")
