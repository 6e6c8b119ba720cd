"""What the package puts on a controller, and what Slurm has there."""

import os
import pwd
import re
from pathlib import Path

from feature_store.errors import SlurmfitError
from feature_store.slurm import commands as slurm
from feature_store.slurm.limits_reader import EPILOG_NAME, PROLOG_NAME, release_of
from job_submit.cli.setup.changes import Command, succeeds
from job_submit.cli.setup.slurm_file import SlurmFile
from job_submit.config.loading import DEFAULT_PATH, Config

USER = "slurmfit"
PACKAGED_DATABASE = "postgresql+psycopg:///slurmfit"
SERVER, GUARDIAN, ADVICE = (f"slurmfit-{name}.service" for name in ("serve", "guard", "advise"))
TIMERS = ("slurmfit-ingest.timer", "slurmfit-train.timer")
TMPFILES = Path("/usr/lib/tmpfiles.d/slurmfit.conf")
OWN_TMPFILES, ENVIRONMENT = Path("/etc/tmpfiles.d/slurmfit.conf"), DEFAULT_PATH.with_name("environment")
SCRIPTS = {"EpilogSlurmctld": EPILOG_NAME, "PrologSlurmctld": PROLOG_NAME}
# After the name of our script, for one that runs it and then the site's own.
WRAPPER_SUFFIX = "-first"
LENDING_LINE = re.compile(r"^[^#\n]*(?:slurmfit-plug|slurmfit_lend).*\n?", re.MULTILINE)


class Host:
    def __init__(self, config: Config) -> None:
        if config.path != DEFAULT_PATH or not TMPFILES.exists():
            raise SlurmfitError(f"this works on the package's units and {DEFAULT_PATH}. Install it, and omit --config.")
        self.settings = slurm.settings()
        self.cluster, path = self.settings["ClusterName"], Path(self.settings["SLURM_CONF"])
        if not (path.exists() and Path(self.settings["StateSaveLocation"]).exists()):
            raise SlurmfitError(f"this host lacks {path} or Slurm's saved state. Run this on the controller.")
        self.directory, self.slurm_conf = path.parent, SlurmFile(path, self.cluster)
        named = self.settings.get("PlugStackConfig", "")
        self.plugstack = Path(named) if named.startswith("/") else self.directory / "plugstack.conf"
        self.plugstack_text = os.fsdecode(self.plugstack.read_bytes()) if self.plugstack.exists() else ""

    @property
    def reconfigure(self) -> list[Command]:
        """An older slurmctld takes up a new epilog only as it starts."""
        is_old = release_of(self.settings) < (23, 11)
        return [Command(("systemctl", "restart", "slurmctld"))] * is_old + [Command(("scontrol", "reconfigure"))]

    @property
    def admin_levels(self) -> list[str]:
        """Empty if accounting does not have our user on this cluster."""
        rows = slurm.accounting_table("user", ["AdminLevel", "Cluster"], USER, "withassoc")
        return [row["AdminLevel"] for row in rows if row["Cluster"] == self.cluster]


def has_account(name: str) -> bool:
    try:
        return bool(pwd.getpwnam(name))
    except KeyError:
        return False


def slurmfit(*words: str) -> tuple[str, ...]:
    return ("runuser", "-u", USER, "--", "/usr/bin/slurmfit", *words)


def postgres(*words: str) -> tuple[str, ...]:
    return ("runuser", "-u", "postgres", "--", *words)


def postgres_has(table: str, column: str) -> bool:
    try:
        return bool(slurm.run(*postgres("psql", "-XAtc", f"SELECT 1 FROM {table} WHERE {column} = '{USER}'")).strip())
    except slurm.SlurmError:
        raise SlurmfitError(
            f"Postgres does not answer. Start it, or take `database` out of {DEFAULT_PATH} to use SQLite."
        ) from None


def unit_states(unit: str) -> list[bool]:
    return [succeeds("systemctl", question, unit) for question in ("is-enabled", "is-active")]
