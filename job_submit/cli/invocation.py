"""What every command starts from: the configuration and the store, each opened on first use."""

import atexit
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import click

from job_submit.config.loading import Config, load_config

if TYPE_CHECKING:
    from feature_store.db.store import Store


class Invocation:
    def __init__(self, config_path: Path | None) -> None:
        self.config_path = config_path

    @cached_property
    def config(self) -> Config:
        return load_config(self.config_path)

    @cached_property
    def config_with_store(self) -> Config:
        """SQLite needs its directory."""
        if not self.config.settings.database:
            self.config.state.create()
        return self.config

    @cached_property
    def store(self) -> "Store":
        from feature_store.db.store import Store
        from job_submit.state.problem_log import log_to_stderr

        # Whichever command sets a record aside says so.
        log_to_stderr()
        store = Store(self.config_with_store.database_url, self.config.state.set_aside)
        # Closing leaves SQLite's store whole in its one file.
        atexit.register(store.close)
        return store

    @cached_property
    def cluster_name(self) -> str | None:
        """From the configuration or the last snapshot of Slurm, if either has it. Slurm itself is not asked."""
        from feature_store.slurm.limits import SiteLimits
        from job_submit.state.directory import read_published

        limits = None if self.config.settings.cluster else read_published(self.config.state.limits, SiteLimits)
        return limits.cluster if limits else self.config.settings.cluster

    @cached_property
    def cluster(self) -> str:
        from feature_store.db.clusters import local_cluster

        with self.store.transaction() as connection:
            return local_cluster(connection, self.cluster_name)

    @property
    def is_admin(self) -> bool:
        """Whether this user can read the state directory, or create it. Others go through the advice service."""
        if self.config.path is None or not os.geteuid():
            return True
        root = self.config.state.root
        nearest = next(path for path in (root, *root.parents) if os.access(path, os.F_OK))
        return os.access(nearest, os.X_OK | (os.R_OK if nearest == root else os.W_OK))

    def catch_up(self) -> None:
        """Bring in what is still in the journal, so that a decision shows at once. Not every reader may."""
        from feature_store.journal.segments import segments

        with suppress(PermissionError):
            if segments(self.config.state.journal):
                from feature_store.db.decision_log import deliver_journal

                deliver_journal(self.store, self.config.state.journal, self.cluster, peek=True)


pass_invocation = click.make_pass_decorator(Invocation)
