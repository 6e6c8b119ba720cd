"""--signal and --deadline on the command line, as the server and the replay learn of them from history."""

import csv
import time

from job_submit.cli.demo.history import Kind
from tests.support.history import generated_export
from tests.support.site import Site
from tests.support.waiting import until

DAY = 86400
RUNS = 500
SIGNAL, DEADLINE = "--signal=B:USR1@600", "--deadline=now+150minutes"
KINDS = (
    *(Kind("user1", name, 4, 8192, 7200, 200, 70, 0.03) for name in ("plain", "warned", "reformed")),
    *(Kind("user1", name, 4, 8192, 7200, 200, 9000, 0.03) for name in ("slow", "due")),
)


def history(until_time):
    """27 days of runs. `warned` stops using --signal after 22 of them, and `reformed` after 5."""
    header, *rows = generated_export(RUNS, until_time, KINDS)
    options = {"warned": (SIGNAL, 22), "reformed": (SIGNAL, 5), "due": (DEADLINE, 27)}
    yield f"{header}|SubmitLine"
    for row in rows:
        name, _, number = row.rpartition("|")[2].partition("_")
        option, days = options.get(name, ("", 0))
        yield f"{row}|" + (f"sbatch {option * (int(number) <= RUNS * days / 27)} job.sh" if number else "")


def test_the_server_keeps_a_trait_until_the_family_has_long_run_without_it(database_url):
    with Site(mode="enforce", require_guardian=False, burst=100, cluster="demo", database=database_url) as site:
        # No family has run for two months, which is no sign that any has changed.
        site.run("ingest", site.write("history.psv", history(time.time() - 60 * DAY)))
        site.run("train")
        site.pretend_slurm().serve()
        until(lambda: ":t120-" in site.ask(name="plain"))
        for kind in KINDS:
            site.ask(name=kind.name)
        reasons = {entry["name"]: entry["reason"].split()[-1].removeprefix("time:") for entry in site.json("log")}
    assert reasons == {"plain": "capped", "warned": "signal", "reformed": "capped", "slow": "raised", "due": "deadline"}


def test_the_replay_does_the_same(site):
    rows = list(history(time.time()))
    site.configure(memory={"lend": False}, time={"soft": False})
    site.run("replay", site.write("history.psv", rows), "--decisions", "decisions.csv")
    names = {row.split("|")[0]: row.split("|")[-2].partition("_")[0] for row in rows}
    with (site.directory / "decisions.csv").open() as file:
        decisions = [(names[row["job_id"]], row["reason"]) for row in csv.DictReader(file)]
    last = dict(decisions)
    assert ("signal" in last["warned"], "deadline" in last["due"], last["reformed"]) == (True, True, "capped")
    assert all("signal" in reason for name, reason in decisions[: RUNS * 18 // 27] if name == "reformed")
    assert not any("signal" in reason for name, reason in decisions if name == "plain")
