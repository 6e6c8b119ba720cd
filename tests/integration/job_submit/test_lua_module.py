"""The module in real Lua interpreters, against servers that misbehave."""

import json
from pathlib import Path

import pytest

from feature_store.marker import find_marker
from tests.support.lua import GOOD, MARKER, NO_VAL, VERSIONS, ScriptedServer, submit

UNCHANGED = {"result": 0, "min_mem_per_node": 8192, "time_limit": 120}


@pytest.fixture
def hook(site):
    site.run("hook", "install", "etc")
    return site.directory / "etc" / "job_submit.lua"


def without_log(job):
    return {key: value for key, value in job.items() if key != "log"}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_good_reply_is_applied_and_appended_to_the_sites_comment(site, hook, version):
    server = ScriptedServer(site.socket, GOOD)
    (job,) = submit(hook, {"admin_comment": "site=1", "name": b'a"%s\n\xff\\'}, version=version)
    assert (job["min_mem_per_node"], job["time_limit"], job["notice"]) == (300, 5, "100% sure")
    assert job["admin_comment"] == f"site=1 {MARKER}:m8192n-300:t120-5"
    assert (server.requests[0]["name"], server.requests[0]["mib_per_node"]) == ('a"%s\n\xff\\', 8192)


@pytest.mark.parametrize("version", ["5.1", "5.4"])
def test_any_bad_reply_leaves_the_job_unchanged(site, hook, version):
    replies = [
        "",
        "garbage\x00\n",
        "x" * 5000,
        GOOD.replace("{id}", "{first}"),
        GOOD[:-1],
        GOOD.replace("300", "0"),
        GOOD.replace("300", "0.5"),
        GOOD.replace("300", "9" * 30),
        GOOD.replace("t5", "t0").replace("-5", "-0"),
        GOOD.replace("300n", "300c").replace("8192n", "8192c"),
        GOOD.replace("m300n", "m400n"),
        "{id} m300n t5  \n",
        GOOD.replace("sure", "\x1b[2J"),
    ]
    ScriptedServer(site.socket, *replies)
    assert [without_log(job) for job in submit(hook, *[{}] * len(replies), version=version)] == [UNCHANGED] * len(
        replies
    )


def test_a_frequency_is_applied_beside_caps_unless_it_is_zero(site, hook):
    ScriptedServer(site.socket, *(GOOD.replace(":t120-5", f":t120-5:f{mhz}-120-180") for mhz in (1600, 0)))
    good, bad = submit(hook, {"environment": {}}, {"environment": {}})
    assert (good["cpu_freq"], good["time_limit"], without_log(bad)) == (1600000, 5, UNCHANGED)


def test_a_reply_below_time_min_is_not_applied(site, hook):
    ScriptedServer(site.socket, GOOD)
    assert without_log(submit(hook, {"time_min": 10})[0]) == UNCHANGED | {"time_min": 10}


def test_fields_are_written_all_or_none(site, hook):
    ScriptedServer(site.socket, GOOD)
    (job,) = submit(hook, {"unwritable": "min_mem_per_node", "admin_comment": "site=1"})
    assert without_log(job) == UNCHANGED | {"admin_comment": "site=1"}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("before", ["", "package.cpath = ''", "package.preload.socket = function() error({}) end"])
def test_with_no_server_or_no_luasocket_the_job_goes_in_and_slurm_logs_why(hook, version, before):
    first, second = submit(hook, {}, {}, version=version, before=before)
    assert first.pop("log").startswith("slurmfit: jobs go in unchanged")
    assert first == second == UNCHANGED


def test_a_missing_module_does_not_stop_the_sites_hook(hook):
    hook.with_name("slurmfit.lua").write_text("this is not Lua")
    assert submit(hook) == [UNCHANGED]


def test_a_hung_server_costs_only_a_few_submissions_their_deadline(site):
    site.configure(hook={"deadline_ms": 20})
    site.run("hook", "install", "etc")
    server = ScriptedServer(site.socket, None)
    # A clock that moves only while a socket is open keeps the test independent of this machine's speed.
    before = "local socket, now = require('socket'), 1000; socket.gettime = function() now = now + 1e-4; return now end"
    jobs = submit(site.directory / "etc" / "job_submit.lua", *[{}] * 200, before=before)
    assert [without_log(job) for job in jobs] == [UNCHANGED] * 200
    assert len(server.requests) <= 2


def test_the_breaker_closes_again(site):
    site.configure(hook={"deadline_ms": 300})
    site.run("hook", "install", "etc")
    ScriptedServer(site.socket, None, None, GOOD)
    before = "local socket, now = require('socket'), 1000; socket.gettime = function() now = now + 0.01; return now end"
    limits = [
        job["time_limit"] for job in submit(site.directory / "etc" / "job_submit.lua", *[{}] * 230, before=before)
    ]
    assert (set(limits[:190]), set(limits[-10:])) == ({120}, {5})


def test_the_script_and_environment_never_leave_the_hook(site, hook):
    server = ScriptedServer(site.socket, "{id} m t  \n")
    scripts = [
        "#!/bin/sh\n#SBATCH --mem=8G\n  # srun --mem=1G\necho hunter2",
        "#!/bin/sh\n" + "echo hunter2\n" * 400_000,
    ]
    submit(hook, *({"script": script, "environment": {"KEY": "hunter2"}} for script in scripts))
    assert [request["traits"] for request in server.requests] == ["", "script_memory reads_end_time"]
    assert "hunter2" not in json.dumps(server.requests)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_script_is_sent_as_a_digest_that_ignores_what_differs_between_runs(site, hook, version):
    server = ScriptedServer(site.socket, "{id} m t  \n")
    lines = (
        "mpirun /opt/pw.x -in run1.in",
        "# other\nmpirun /usr/pw.x -in run22.in",
        "mpirun /opt/ph.x -in run1.in",
    )
    submit(hook, *({"script": f"#!/bin/sh\n{line}\n"} for line in lines), version=version)
    first, again, other = (request["script"] for request in server.requests)
    assert first == again != other
    assert "pw.x" not in json.dumps(server.requests)


TRAITS = {
    "numactl --membind=0 ./a": "",
    "srun --mem-bind=local ./a": "",
    "./a --members 4 --remember": "",
    "./a   # --mem=16G was too much, and --signal isn't needed": "",
    "#SBATCH --mem=8G # not --signal": "",
    "##SBATCH --signal=USR1": "",
    "#SBATCH --signal=USR1@60": "signal",
    "#SBATCH --deadline=noon": "deadline",
    "cellranger count --localmem=7": "script_memory",
    "1" * 60_000: "",
    "trap " * 12_000: "signal",
    "java -Xmx7g -jar a.jar": "script_memory",
    'echo "step # 1"; java -Xmx7g a': "script_memory",
    "echo 'step # 1'; java -Xmx7g a": "script_memory",
    "srun worker --memory-limit 2GiB": "script_memory",
    "srun \\\n  --mem=4G ./a": "script_memory",
    "python -m distributed.cli.dask_worker --memory-limit 2GiB": "script_memory workflow",
    "srun --mem-per-cpu 1G ./a": "script_memory",
    "./a -m $SLURM_MEM_PER_NODE": "script_memory",
    "./a --stop-at $SLURM_JOB_END_TIME": "reads_end_time",
    "sort -S20G in": "script_memory",
    "STAR --limitBAMsortRAM 30000000000": "script_memory",
    "MEM_GB=12 ./pipeline": "script_memory",
    "./a --cache=1500MiB": "script_memory",
    "/opt/jdk/bin/java -jar a.jar": "script_memory",
    "./a $(cat /sys/fs/cgroup/memory.max)": "script_memory",
    "./a --node 3 /data/java/reads_10G.fa --program=x --params p; sleep 5m; dd bs=1M": "",
    "jupyter lab --no-browser": "interactive",
    "/usr/lib/rstudio-server/bin/rserver": "interactive",
    "jupyter nbconvert --execute a.ipynb": "",
    "trap 'rm -r tmp' EXIT ERR; ./a": "",
    "trap checkpoint SIGUSR1": "signal",
    'trap "touch stop" 10 EXIT': "signal",
    "trap cleanup EXIT; srun ./a": "unclear_ending",
    "./a || scancel $SLURM_JOB_ID": "unclear_ending",
    "-" * 60_000 + " mem": "",
}


@pytest.mark.parametrize("version", ["5.1", "5.4"])
def test_only_what_a_script_really_does_exempts_it(site, hook, version):
    server = ScriptedServer(site.socket, "{id} m t  \n")
    submit(hook, *({"script": f"#!/bin/sh\n{line}\n"} for line in TRAITS), version=version)
    assert dict(zip(TRAITS, (request["traits"] for request in server.requests), strict=True)) == TRAITS


@pytest.mark.parametrize("version", ["5.1", "5.4"])
def test_a_planned_time_leaves_the_limit_and_never_replaces_the_owners_time_min(site, hook, version):
    marker = f"{MARKER}:m8192n-300:p120-5:l8192n:lent"
    ScriptedServer(site.socket, f"{{id}} m300n t {marker} \n")
    planned, own = submit(hook, {}, {"time_min": 10}, version=version)
    assert planned == UNCHANGED | {"min_mem_per_node": 300, "time_min": 5, "admin_comment": marker}
    assert without_log(own) == UNCHANGED | {"time_min": 10}


@pytest.mark.parametrize(
    "script", sorted((Path(__file__).parents[2] / "data/self-sizing").glob("*.sbatch")), ids=lambda path: path.stem
)
def test_a_script_that_sizes_itself_or_is_a_session_says_so(site, hook, script):
    expected, server = json.loads(script.with_suffix(".expected.json").read_text()), ScriptedServer(site.socket, GOOD)
    submit(hook, {"script": script.read_text(), "environment": expected.get("env", {})})
    assert set(server.requests[0]["traits"].split()) & set(expected["traits_any_of"])


@pytest.mark.parametrize("version", ["5.1", "5.4"])
@pytest.mark.parametrize(
    ("reply", "time_min", "expected"),
    [
        (f"td120s {MARKER}:p120-5", NO_VAL, (120, 5)),
        (f"ts {MARKER}:p120-5", NO_VAL, (NO_VAL, 0)),
        ("td120s ", 10, (120, 10)),
        ("td120 ", 10, (120, 10)),
        ("td5s ", 10, (NO_VAL, 0)),
        ("ts ", 10, (NO_VAL, 0)),
        ("t ", 10, (NO_VAL, 10)),
        ("garbage", 10, (NO_VAL, 0)),
        (f"t180d120 {MARKER}:t120-180", NO_VAL, (180, 120)),
    ],
)
def test_no_time_min_is_left_without_a_limit_where_it_may_be_soft(site, hook, version, reply, time_min, expected):
    ScriptedServer(site.socket, f"{{id}} m {reply} \n")
    (job,) = submit(hook, {"time_limit": NO_VAL, "time_min": time_min}, version=version)
    assert (job["time_limit"], job["time_min"]) == expected


def test_an_array_that_gets_no_reply_is_noted_for_the_guardian_once_the_server_lends(site, hook):
    ScriptedServer(site.socket, "", GOOD.replace("-5 ", "-5:lent "), "")
    array = {"array_inx": "1-9", "admin_comment": "site"}
    before, _, noted, opted_out = submit(
        hook, array, {}, array | {"num_tasks": 2, "shared": 0}, array | {"script": "#!/bin/sh\n# slurmfit: off"}
    )
    assert without_log(noted) == UNCHANGED | {"admin_comment": "site slurmfit:unanswered:8192n,exclusive,spans_nodes"}
    assert without_log(before) == opted_out == UNCHANGED | {"admin_comment": "site"}


def test_admin_comment_is_left_alone_on_an_unchanged_job_and_json_stays_valid_on_others(site, hook):
    ScriptedServer(site.socket, *[f"{{id}} m t {MARKER} \n"] * 2, GOOD)
    comments = [None, '{"a": 1}', '{"a": {"b": [1]}}\n', "{ }", "[1]", "[]"]
    jobs = submit(hook, *({"admin_comment": each} for each in comments))
    assert [job.get("admin_comment") for job in jobs[:2]] == comments[:2]
    marker = f"{MARKER}:m8192n-300:t120-5"
    expected = [{"a": {"b": [1]}, "slurmfit": marker}, {"slurmfit": marker}, [1, marker], [marker]]
    assert [json.loads(job["admin_comment"]) for job in jobs[2:]] == expected
    assert {str(find_marker(job["admin_comment"])) for job in jobs[2:]} == {marker}


def test_the_server_is_told_what_the_sites_script_has_raised(site):
    floors = """function slurm_job_submit(job)
      job.min_mem_per_node = math.max(job.min_mem_per_node or 0, 4096)
      job.time_limit = job.time_limit > 1e9 and 60 or math.max(job.time_limit, 30)
    end"""
    hook, server = site.write("job_submit.lua", floors), ScriptedServer(site.socket, "{id} m t  \n")
    site.run("hook", "install", "--edit", ".")
    submit(hook, {}, {"min_mem_per_node": 100}, {"time_limit": 5}, {"min_mem_per_node": None, "time_limit": NO_VAL})
    assert [request["traits"] for request in server.requests] == ["", "site_memory", "site_time", ""]


def test_cpus_for_each_task_are_not_taken_for_gres(site, hook):
    server = ScriptedServer(site.socket, "{id} m t  \n")
    submit(hook, *({"tres_per_task": tres} for tres in ("cpu:4", "cpu=4", "cpu=4,gres/gpu=1", "gres:gpu:1")))
    assert [request["traits"] for request in server.requests] == ["", "", "gres constrained", "gres constrained"]


def test_it_lives_beside_a_sites_own_hook(site):
    own = """function slurm_job_submit(job)
      job.admin_comment = job.name
      return job.name == "banned" and slurm.ERROR or slurm.SUCCESS
    end
    """
    hook = site.write("job_submit.lua", own)
    lines = site.run("hook", "install", ".").stdout
    assert hook.read_text() == own
    hook.write_text(own + lines)
    ScriptedServer(site.socket, GOOD)
    banned, forger = submit(hook, {"name": "banned"}, {"name": MARKER + ":t999-120"})
    assert (banned["result"], banned["time_limit"], forger["time_limit"]) == (1, 120, 5)
    assert forger["admin_comment"].count("slurmfit:") == 1
    assert "Add this" not in site.run("hook", "install", ".").stdout
