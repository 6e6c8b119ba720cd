"""Checks that slurmctld can load the site's job_submit.lua, and that this calls the Lua module.

The script is tried in a child process. Asking the controller would show only the last copy that it could load.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from feature_store.errors import SlurmfitError
from feature_store.request import Request
from feature_store.slurm import commands as slurm
from feature_store.units import MINUTE, format_seconds
from job_submit.cli.checks.findings import PROBLEM, WARNING, Finding, finding
from job_submit.config.loading import Config
from job_submit.hook.install import module_text
from job_submit.hook.site_script import LUA_VERSIONS, MODULE_NAME, SITE_HOOK_NAME, compiled, lupa_module
from job_submit.server.protocol import PROTOCOL

TRIAL_TIMEOUT_S = 20
_LUA_DIRECTORIES = ("usr/lib/*/lua", "usr/lib*/lua", "usr/local/lib*/lua")
_RUN_LUA = "import sys, {0}; {0}.LuaRuntime().globals().loadfile(sys.argv[1])(*sys.argv[2:])"


def _plugins(settings: dict[str, str]) -> list[Path]:
    return [Path(each) / "job_submit_lua.so" for each in settings.get("PluginDir", "").split(":")]


def _linked_lua(settings: dict[str, str]) -> tuple[str, list[Path]]:
    """The version that Slurm's plugin links, and the directories of its C modules."""
    plugins = _plugins(settings)
    linked = next((re.search(rb"liblua-?(5\.\d)", path.read_bytes()) for path in plugins if path.exists()), None)
    version = linked[1].decode() if linked else "5.?"
    return version, [path for pattern in _LUA_DIRECTORIES for path in Path("/").glob(f"{pattern}/{version}")]


def _site_hook(settings: dict[str, str]) -> Path:
    return Path(settings.get("SLURM_CONF", "/etc/slurm/slurm.conf")).with_name(SITE_HOOK_NAME)


def check_hook(settings: dict[str, str], config: Config) -> Iterator[Finding]:
    version, libraries = _linked_lua(settings)
    yield _check_site_hook(_site_hook(settings), version, libraries, config)
    found = any((each / "socket/unix.so").exists() for each in libraries)
    yield finding(
        "LuaSocket", found, f"installed for Lua {version}", f"not found for Lua {version}", "Install lua-socket."
    )


def check_lua(settings: dict[str, str]) -> None:
    """Raises SlurmfitError where a reconfigure with the Lua plugin would kill slurmctld."""
    if not any(path.exists() for path in _plugins(settings)):
        raise SlurmfitError("this Slurm has no job_submit/lua plugin. Build it with Lua's headers installed.")
    path = _site_hook(settings)
    if path.exists() and path.stat().st_size and (trial := _trial(path, *_linked_lua(settings)))[0] == "broken":
        raise SlurmfitError(f"{path} does not load ({trial[2]}). Mend it first.")


def unheeded_floors(settings: dict[str, str], config: Config) -> list[dict[str, Any]]:
    """A rule for each partition in which the site's script raises small jobs to more than the policy's floors."""
    names, rules = [each["PartitionName"] for each in slurm.show("partition")], []
    outcome, _, floors = _trial(_site_hook(settings), *_linked_lua(settings), "floors", *names)
    for name, text in zip(names, floors.split(",") if outcome == "floors" and floors else (), strict=False):
        mib, minutes = map(int, text.split())
        job = Request(cluster=settings["ClusterName"], partition=name, user="")
        ours, rule = config.rule_set.resolve(job)[0], dict[str, Any]()
        if mib > max(1, ours.memory.floor):
            rule["memory"] = {"floor": f"{mib}M"}
        if minutes * MINUTE > ours.time.floor_s(planned=False):
            rule["time"] = {"floor": format_seconds(minutes * MINUTE)}
        rules += [{"match": {"partition": name}} | rule] if rule else []
    return rules


def check_floors(settings: dict[str, str], config: Config) -> Iterator[Finding]:
    if names := ", ".join(rule["match"]["partition"] for rule in unheeded_floors(settings, config)):
        found = f"the site's job_submit.lua raises small jobs in {names} above the policy's floors, so caps undercut it"
        yield Finding("floors", WARNING, found, "Run `slurmfit setup`, or raise memory.floor and time.floor there.")


def try_update(settings: dict[str, str], uid: int) -> tuple[str, str]:
    """Whether the site's slurm_job_modify "accepts" or "refuses" this user's updates, and which it refuses."""
    version, libraries = _linked_lua(settings)
    outcome, _, detail = _trial(_site_hook(settings), version, libraries, "updates", str(uid))
    return outcome, detail


def _check_site_hook(path: Path, version: str, libraries: list[Path], config: Config) -> Finding:
    install = f"Run `slurmfit setup`, or `slurmfit hook install --edit {path.parent}`."
    if not path.exists():
        return Finding("hook", PROBLEM, f"{path} does not exist", install)
    bytecode = compiled(path.read_bytes())
    version = version if version in LUA_VERSIONS else next(iter(bytecode), LUA_VERSIONS[0])
    outcome, module, detail = _trial(path, version, libraries)
    # A script that calls `adjust` itself may do so for some jobs only.
    if outcome == "not called" and module and b"adjust" in bytecode.get(version, b""):
        outcome, detail = "unknown", "it does not for a trial job"
    match outcome:
        case "broken":
            fix = "Mend it now: slurmctld can die at its next start or `scontrol reconfigure`."
            return Finding("hook", PROBLEM, f"{path} does not load under Lua {version}: {detail}", fix)
        case "unknown":
            fix = "Submit a job, and see that `slurmfit log` lists it."
            return Finding("hook", WARNING, f"cannot tell whether {path} calls slurmfit: {detail}", fix)
        case "repeated":
            return Finding("hook", PROBLEM, f"{path} calls slurmfit more than once for a job", "Keep only one call.")
        case "not called":
            fix = f"Remove any lines of your own that name {MODULE_NAME}. {install}"
            return Finding("hook", PROBLEM, f"{path} does not call slurmfit", fix)
    installed, fix = Path(module).read_text(errors="replace"), f"Run `slurmfit hook install {Path(module).parent}`."
    if f"local PROTOCOL = {PROTOCOL}\n" not in installed:
        return Finding("hook", PROBLEM, f"{module} is of another release, so no job is changed", fix)
    current = installed == module_text(config)
    return finding("hook", current, module, "written for another configuration or release", fix, WARNING)


def _trial(path: Path, version: str, libraries: list[Path], question: str = "", *subjects: str) -> list[str]:
    """The outcome, the path of the module that was loaded, and any error."""
    version, modules = version if version in LUA_VERSIONS else LUA_VERSIONS[0], [f"{each}/?.so" for each in libraries]
    arguments = [files("job_submit") / "hook/trial.lua", path, version, ";".join(modules), question, *subjects]
    command = [sys.executable, "-P", "-c", _RUN_LUA.format(lupa_module(version)), *map(str, arguments)]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TRIAL_TIMEOUT_S, check=True
        )
    except subprocess.SubprocessError:
        return ["unknown", "", "a trial run of it did not finish"]
    return os.fsdecode(result.stdout).split("\0")[-3:]
