"""`slurmfit guard`: watches the queue until told to stop, then gives every job its request back."""

import signal
import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from feature_store.errors import SlurmfitError
from feature_store.journal import Journal
from feature_store.limits_survey import maintenance_starts
from feature_store.slurm import SlurmDenied, SlurmError
from job_submit.bulletins import Heartbeat, forget_harm
from job_submit.complaints import ProblemLog, log
from job_submit.guardian.actions import restore_all
from job_submit.guardian.clerk import Clerk
from job_submit.guardian.watch import Watch, queue_listing
from job_submit.policy.config import Config, load_config
from job_submit.state_dir import publish

FIRST_ROUND_S = 6


class GuardianDaemon:
    def __init__(self, config: Config) -> None:
        self._config, self._state = config, config.state
        self._stopping, self._reloading = threading.Event(), False
        self._problems = ProblemLog()
        self._journal = Journal(self._state.journal)
        self._maintenance: tuple[int, ...] = ()
        self._heartbeat = Heartbeat(time=0, fresh_until=0)
        self._powerless = False

    def run(self) -> None:
        self._state.create()
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_reloading", True))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._stopping.set())
        while not self._state.try_lock("guardian"):
            self._problems.report("lock", f"another guardian is using {self._state.root}; waiting to take over")
            if self._stopping.wait(1):
                return
        clerk, watch = Clerk(self._config, self._problems), Watch(self._config, self._journal)
        clerk.start()
        clerk.first_round.wait(FIRST_ROUND_S)
        log.info("guarding the queue every %d s", watch.settings.interval)
        while not self._stopping.is_set():
            started = time.monotonic()
            if self._reloading:
                self._reload(watch)
            with self._problems.catching("queue"):
                self._cycle(watch, clerk)
            self._stopping.wait(watch.settings.interval - (time.monotonic() - started))
        self._stop(watch, clerk)

    def _reload(self, watch: Watch) -> None:
        self._reloading = self._powerless = False
        try:
            watch.config = load_config(self._config.path)
        except SlurmfitError as error:
            log.error("keeping the running configuration: %s", error)

    def _cycle(self, watch: Watch, clerk: Clerk) -> None:
        seen_at = time.time()
        jobs, acting = watch.look(), not clerk.other_guardian_acts
        # The most urgent work comes first, and a fault in one part does not stop the next.
        if acting:
            self._problems.clear("standby")
            with self._problems.catching("extending"):
                self._raise_first(watch.extend(jobs, clerk.limits))
        else:
            self._problems.report("standby", "another controller's guardian is acting; standing by")
            watch.stand_by()
        with self._problems.catching("accounting"):
            watch.command_lines.look_up(jobs)
        watch.command_lines.note_families(jobs, seen_at)
        if acting:
            with self._problems.catching("command lines"):
                self._raise_first(watch.heed_command_lines(jobs, clerk.limits))
        with self._problems.catching("reservations"):
            self._maintenance = maintenance_starts(seen_at)
        if acting:
            with self._problems.catching("rescuing"):
                watch.review_ended(jobs, clerk.limits)
            with self._problems.catching("restoring"):
                self._raise_first(watch.restore_pending(jobs, clerk.limits, self._maintenance))
            watch.record_sightings(jobs)
        self._journal.close()
        self._heartbeat = watch.heartbeat(jobs, seen_at, acting, self._maintenance)
        # A guardian that may not change jobs protects none, so the server must not cap on its word.
        if self._powerless:
            self._heartbeat = replace(self._heartbeat, fresh_until=0)
        clerk.healthy_until = self._heartbeat.fresh_until
        with self._problems.catching("heartbeat"):
            forget_harm(self._state, seen_at - watch.settings.backoff)
            publish(self._state.heartbeat, self._heartbeat)
            publish(self._state.queue, queue_listing(jobs, seen_at))

    def _stop(self, watch: Watch, clerk: Clerk) -> None:
        with suppress(OSError):
            publish(self._state.heartbeat, replace(self._heartbeat, fresh_until=0))
        self._journal.close()
        try:
            if not clerk.other_guardian_acts:
                restored, refusals = restore_all(self._state, "the guardian stopped", watch.look())
                log.info("stopping; restored %d jobs", restored)
                self._raise_first(refusals)
        finally:
            clerk.hand_over()

    def _raise_first(self, refusals: list[SlurmError]) -> None:
        self._powerless |= any(isinstance(refusal, SlurmDenied) for refusal in refusals)
        if refusals:
            raise SlurmfitError(f"Slurm refused a change, {refusals[0]}")
