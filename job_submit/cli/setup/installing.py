"""The changes that take a controller from the package alone to a running slurmfit."""

import grp
import os
import pwd
import shlex
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from feature_store.errors import SlurmfitError
from feature_store.slurm import commands as slurm
from feature_store.slurm.limits_reader import EMPTY_EPILOG, calls_script, runs_script
from job_submit.cli.checks.hook import check_lua, unheeded_floors
from job_submit.cli.setup import host as site
from job_submit.cli.setup.changes import Change, Command, needed
from job_submit.cli.setup.host import USER, Host
from job_submit.cli.setup.slurm_file import with_line
from job_submit.config.editing import ConfigFile
from job_submit.config.loading import DEFAULT_PATH, Config, load_config
from job_submit.hook import site_script
from job_submit.hook.install import hook_writes
from job_submit.hook.writes import Write
from job_submit.node.install import PACKAGED_LINE

# What systemd gives a unit.
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LATER = "the timers will try again. Until they have enough history, no job is changed."


def setup_changes(config_path: Path | None) -> Iterator[Change]:
    """Slurm is touched only once the store works, and it calls nothing before that is in place."""
    host = Host(load_config(config_path))
    if "slurmdbd" not in host.settings.get("AccountingStorageType", ""):
        raise SlurmfitError("Slurm keeps no accounting to learn from. Set up slurmdbd first.")
    policy = _policy(host)
    config = policy.config
    yield Write(policy.path, policy.content)
    yield from _account(host, config)
    if config.settings.database == site.PACKAGED_DATABASE and site.has_account("postgres"):
        if not site.postgres_has("pg_roles", "rolname"):
            yield Command(site.postgres("createuser", USER))
        if not site.postgres_has("pg_database", "datname"):
            yield Command(site.postgres("createdb", "--owner", USER, USER))
    units = [site.SERVER, site.GUARDIAN, *site.TIMERS]
    units += [site.ADVICE] * (_is_primary(host) and config.names_advice_host)
    stopped = [unit for unit in units if not all(site.unit_states(unit))]
    if site.TIMERS[0] in stopped:
        yield Command(site.slurmfit("ingest", "-S", "now-90days"))
        yield Command(site.slurmfit("train", "--if-due"), _LATER)
    yield from _slurm(host, config)
    if stopped:
        yield Command(("systemctl", "enable", "--now", *stopped))
    if site.SERVER not in stopped and policy.content != policy.path.read_bytes():
        yield Command(("systemctl", "try-reload-or-restart", site.SERVER, site.GUARDIAN))


def _is_primary(host: Host) -> bool:
    return slurm.controller(host.settings)[0] in ("localhost", socket.gethostname(), socket.gethostname().split(".")[0])


def _policy(host: Host) -> ConfigFile:
    file = ConfigFile(DEFAULT_PATH)
    config = file.config
    has_postgres = site.has_account("postgres") or Path("/run/postgresql").exists()
    if config.settings.database == site.PACKAGED_DATABASE and not has_postgres:
        file.set("database", None)
    # Where the nodes' agents look for it.
    if "munge" in host.settings["AuthType"] and not config.names_advice_host and _is_primary(host):
        file.set("host", slurm.controller(host.settings)[1], "advice")
    known = config.values.get("rule", [])
    for rule in unheeded_floors(host.settings, config):
        if rule not in known:
            file.add_first_rule(rule)
    return file


def _account(host: Host, config: Config) -> Iterator[Change]:
    if not site.has_account(USER):
        yield Command(("systemd-sysusers", "slurmfit.conf"))
    group = grp.getgrgid(pwd.getpwnam(slurm.slurm_user(host.settings)).pw_gid).gr_name
    if group != "slurm" and not site.OWN_TMPFILES.exists():
        yield Write(site.OWN_TMPFILES, site.TMPFILES.read_text().replace(" slurm\n", f" {group}\n").encode())
    places = (config.state.harm, Path(config.settings.socket).parent)
    if not all(each.exists() and (each.group() == group or site.OWN_TMPFILES.exists()) for each in places):
        yield Command(("systemd-tmpfiles", "--create", "slurmfit.conf"))
    programs, conf = Path(shutil.which("squeue") or "").absolute().parent, os.environ.get("SLURM_CONF")
    lines = f"PATH={programs}:{_USUAL_PATH}\n" * (str(programs) not in _USUAL_PATH.split(":"))
    lines += f"SLURM_CONF={conf}\n" * bool(conf)
    if lines and not site.ENVIRONMENT.exists():
        yield Write(site.ENVIRONMENT, os.fsencode(lines))
    # An Operator could extend jobs, but not size waiting ones.
    if not (levels := host.admin_levels):
        yield Command(("sacctmgr", "-i", "add", "user", USER, "account=root", f"cluster={host.cluster}"))
    if "Administrator" not in levels:
        yield Command(("sacctmgr", "-i", "modify", "user", USER, "set", "adminlevel=administrator"))


def _slurm(host: Host, config: Config) -> Iterator[Change]:
    conf, own_hook = host.slurm_conf, host.directory / site_script.SITE_HOOK_NAME
    plugins = next(reversed(conf.values("JobSubmitPlugins")), None)
    has_lua = "lua" in (plugins or "")
    own_script = site_script.without_slurmfit(own_hook.read_bytes()) if own_hook.exists() else b""
    if not has_lua and own_script not in (b"", site_script.NEW_SITE_HOOK):
        raise SlurmfitError(f"{own_hook} is not in use, and would come into force. Move it away, or turn it on first.")
    check_lua(host.settings)
    files = needed(hook_writes(config, host.directory, edit=True))
    yield from files
    # slurmctld loads the module again only when job_submit.lua is newer.
    module = host.directory / site_script.MODULE_NAME
    if own_hook.exists() and (files or module.stat().st_mtime > own_hook.stat().st_mtime):
        yield Command(("touch", str(own_hook)))
    if not has_lua:
        conf.replace("JobSubmitPlugins", plugins, f"{plugins},lua" if plugins else "lua")
    for key, name in site.SCRIPTS.items():
        own, ours = conf.values(key), host.directory / name
        if not any(calls_script(name, each) or each == str(ours) for each in own):
            if own and own[-1]:
                text = f'#!/bin/sh\n{shlex.quote(str(ours))}\nexec {shlex.quote(own[-1])} "$@"\n'
                yield Write(ours := ours.with_name(name + site.WRAPPER_SUFFIX), os.fsencode(text), 0o755)
            conf.replace(key, own[-1] if own else None, str(ours))
    if not conf.values("Epilog"):
        conf.replace("Epilog", None, EMPTY_EPILOG)
    # A pattern that matches nothing is no error, so hosts without the node package are not affected.
    plugstack = [Write(host.plugstack, os.fsencode(with_line(host.plugstack_text, PACKAGED_LINE)))]
    writes = needed(plugstack * (not site.LENDING_LINE.search(host.plugstack_text)) + conf.writes())
    yield from writes
    is_in_force = "lua" in host.settings.get("JobSubmitPlugins", "")
    if writes or not (is_in_force and all(runs_script(host.settings, *each) for each in site.SCRIPTS.items())):
        yield from host.reconfigure
