"""The changes that take slurmfit out of a site, in an order that harms no job."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from feature_store.slurm import commands as slurm
from feature_store.slurm.lending import WORD
from feature_store.slurm.limits_reader import EMPTY_EPILOG, TASK_PROLOG_NAME, calls_script
from job_submit.cli.setup import host as site
from job_submit.cli.setup.changes import Change, Command, needed
from job_submit.cli.setup.host import USER, Host
from job_submit.cli.setup.slurm_file import SlurmFile
from job_submit.config.loading import Config
from job_submit.hook import site_script
from job_submit.hook.writes import Write

_SCRIPTS = site.SCRIPTS | {"TaskProlog": TASK_PROLOG_NAME}
_PLUGSTACK_LINE = re.compile(rf"{site.LENDING_LINE.pattern}|^[^#\n]*slurmfit/predict_time.*\n?", re.MULTILINE)
# Keeps a list of names within the 128 KiB that Linux allows an argument.
_NODES_IN_CALL = 1000


def release_jobs(config: Config) -> Iterator[Change]:
    """The guardian, the epilog and the nodes' plugin stay for as long as a job depends on them."""
    host = Host(config)
    yield from _disable(site.SERVER, site.ADVICE, *site.TIMERS, "slurmfit-digest.timer")
    if host.admin_levels:
        yield Command(site.slurmfit("restore", "--wait"))
    yield from _disable(site.GUARDIAN)


def _disable(*units: str) -> Iterator[Change]:
    if running := [unit for unit in units if any(site.unit_states(unit))]:
        yield Command(("systemctl", "disable", "--now", *running))


def restore_slurm(config: Config) -> Iterator[Change]:
    """A file goes only once the running Slurm no longer names it, and stays if a site's own script calls it."""
    host = Host(config)
    conf, own_hook, unused = host.slurm_conf, host.directory / site_script.SITE_HOOK_NAME, list[Path]()
    writes = list(_own_memory_limits(host))
    if _PLUGSTACK_LINE.search(host.plugstack_text):
        writes.append(Write(host.plugstack, os.fsencode(_PLUGSTACK_LINE.sub("", host.plugstack_text)) or None))
    for key, name in _SCRIPTS.items():
        wrapper = host.directory / (name + site.WRAPPER_SUFFIX)
        for value in conf.values(key):
            if Path(value) == wrapper:
                conf.replace(key, value, shlex.split(wrapper.read_text())[-2])
            elif Path(value).name == name:
                conf.replace(key, value, "")
        unused += [wrapper] + [host.directory / name] * (not any(calls_script(name, each) for each in conf.values(key)))
    conf.replace("Epilog", EMPTY_EPILOG, "")
    script = site_script.without_slurmfit(own_hook.read_bytes()) if own_hook.exists() else b""
    if script == site_script.NEW_SITE_HOOK:
        unused.append(own_hook)
        for plugins in conf.values("JobSubmitPlugins"):
            conf.replace("JobSubmitPlugins", plugins, ",".join(each for each in plugins.split(",") if each != "lua"))
    elif script:
        writes.append(Write(own_hook, script))
    unused += [host.directory / site_script.MODULE_NAME] * (not site_script.names_module(script))
    yield from (changes := needed([*writes, *conf.writes()]))
    if (removals := needed(Write(path, None, generated=True) for path in unused)) or changes:
        yield from (*host.reconfigure, *removals)


def _own_memory_limits(host: Host) -> list[Write]:
    """Before the plugin goes, since a node with MinRAMSpace raised and no plugin has no limits."""
    conf = SlurmFile(host.directory / "cgroup.conf", host.cluster)
    largest_mib = max((int(node["RealMemory"]) for node in slurm.show("node")), default=0)
    for value in conf.values("MinRAMSpace"):
        if value.isdecimal() and int(value) >= largest_mib > 0:
            conf.replace("MinRAMSpace", value, "")
    return conf.writes()


def remove_traces(config: Config, purge: bool) -> Iterator[Change]:
    host, delimiter, by_comment = Host(config), slurm.unguessable_delimiter(), defaultdict(list)
    listing = slurm.run("sinfo", "--noheader", "--all", "--Node", "-O", f"NodeList:{delimiter},Comment:{delimiter}")
    for node, comment in dict(slurm.rows_of(listing, delimiter, 2)).items():
        if f"{WORD}=" in comment:
            by_comment[re.sub(rf" ?{WORD}=\S*", "", comment).strip()].append(node)
    for comment, nodes in by_comment.items():
        for start in range(0, len(nodes), _NODES_IN_CALL):
            names = ",".join(nodes[start : start + _NODES_IN_CALL])
            yield Command(("scontrol", "update", f"NodeName={names}", f"Comment={comment}"))
    if host.admin_levels:
        yield Command(("sacctmgr", "-i", "delete", "user", USER, f"cluster={host.cluster}"))
    if not purge:
        return
    if config.settings.database == site.PACKAGED_DATABASE and site.has_account("postgres"):
        yield from (Command(site.postgres(program, "--if-exists", USER)) for program in ("dropdb", "dropuser"))
    if config.state.root.exists():
        yield Command(("rm", "-r", str(config.state.root)))
    yield from (Write(path, None, generated=True) for path in (site.OWN_TMPFILES, site.ENVIRONMENT))
    if site.has_account(USER):
        yield Command(("userdel", USER))
