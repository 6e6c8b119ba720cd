"""`slurmfit guard`: the background process. It watches the queue until told to stop, then gives requests back."""

import signal
import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from feature_store.errors import SlurmfitError
from feature_store.journal.segments import Journal
from feature_store.slurm import commands as slurm
from feature_store.slurm.commands import SlurmDenied, SlurmError
from feature_store.slurm.limits import Reservations
from feature_store.slurm.limits_reader import time_min_is_soft
from feature_store.slurm.reservations import read_reservations
from job_submit.config.loading import Config, load_config
from job_submit.guardian.actions import restore_all
from job_submit.guardian.background import Background
from job_submit.guardian.early_ingest import EarlyIngest
from job_submit.guardian.late_sizing import LateSizing
from job_submit.guardian.monitor import QueueMonitor
from job_submit.guardian.queue import QueuedJob
from job_submit.guardian.remedies import has_our_plan
from job_submit.guardian.unanswered import UnansweredArrays
from job_submit.state.directory import publish
from job_submit.state.harm import forget_refusals, list_near_limit
from job_submit.state.problem_log import ProblemLog, log
from job_submit.state.status import Heartbeat

FIRST_ROUND_S = 6


class GuardianDaemon:
    def __init__(self, config: Config) -> None:
        self._config, self._state = config, config.state
        self._stopping, self._reloading = threading.Event(), False
        self._problems = ProblemLog()
        self._journal = Journal(self._state.journal)
        self._late_sizing, self._early_ingest = LateSizing(config.settings.socket, self._journal), EarlyIngest(config)
        self._unanswered = UnansweredArrays(config.settings.socket, self._journal)
        self._reservations: Reservations = {}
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
        background = Background(self._config, self._problems, guards=True)
        monitor = QueueMonitor(self._config, self._journal)
        background.start()
        background.first_round.wait(FIRST_ROUND_S)
        log.info("guarding the queue every %d s", monitor.settings.interval)
        while not self._stopping.is_set():
            started = time.monotonic()
            if self._reloading:
                self._reload(monitor)
                background.read_limits_soon()
            with self._problems.catching("queue"):
                self._cycle(monitor, background)
            self._stopping.wait(monitor.settings.interval - (time.monotonic() - started))
        self._stop(monitor, background)

    def _reload(self, monitor: QueueMonitor) -> None:
        self._reloading = self._powerless = self._late_sizing.denied = False
        with self._problems.catching("reloading"):
            forget_refusals(self._state)
        try:
            monitor.config = load_config(self._config.path)
        except SlurmfitError as error:
            log.error("keeping the running configuration: %s", error)

    def _cycle(self, monitor: QueueMonitor, background: Background) -> None:
        seen_at = time.time()
        jobs, acting = monitor.look(), not background.other_guardian_acts
        with self._problems.catching("epilog's list"):
            monitor.tell_epilog(jobs, seen_at)
        # The most urgent work comes first, and a fault in one part does not stop the next.
        if acting:
            self._problems.clear("standby")
            with self._problems.catching("extending"):
                self._raise_first(monitor.extend(jobs, background.limits))
        else:
            self._problems.report("standby", "another controller's guardian is acting; standing by")
            monitor.stand_by()
        jobs += background.with_decisions(monitor.unmarked, seen_at)
        with self._problems.catching("accounting"):
            monitor.command_lines.look_up(jobs)
        monitor.command_lines.note_families(jobs, seen_at)
        if acting:
            with self._problems.catching("command lines"):
                self._raise_first(monitor.heed_signals(jobs, background.limits))
            with self._problems.catching("deadlines"):
                self._raise_first(monitor.heed_deadlines(jobs, background.limits))
        with self._problems.catching("reservations"):
            partitions = background.limits.partitions if background.limits else {}
            self._reservations = read_reservations(seen_at, {name: each.host_list for name, each in partitions.items()})
        if acting:
            harmed = background.harmed_families(since=time.time() - monitor.settings.backoff)
            with self._problems.catching("planned times"):
                self._check_plans(jobs, monitor, background)
            with self._problems.catching("endings"):
                monitor.note_missed_kills(jobs)
            with self._problems.catching("restoring"):
                self._raise_first(monitor.restore_pending(jobs, background.limits, self._reservations, harmed))
            monitor.record_sightings(jobs)
            self._size_waiting_jobs(jobs, monitor, harmed, seen_at)
        self._journal.close()
        self._heartbeat = monitor.heartbeat(seen_at, acting, background.limits)
        # A guardian that may not change jobs, or hears of no harm, protects none. The server must not cap on its word.
        if self._powerless or background.is_stuck:
            self._heartbeat = replace(self._heartbeat, fresh_until=0)
        background.healthy_until = self._heartbeat.fresh_until
        with self._problems.catching("heartbeat"):
            publish(self._state.heartbeat, self._heartbeat)
            background.publish_queue(jobs, seen_at)

    def _check_plans(self, jobs: list[QueuedJob], monitor: QueueMonitor, background: Background) -> None:
        planned, limits = (
            [job for job in jobs if (job.waiting or job.active) and has_our_plan(job)],
            background.limits,
        )
        # Asked afresh, because backfill starts to cut limits as soon as the option is off.
        if planned and not time_min_is_soft(slurm.settings()):
            self._raise_first(monitor.drop_plans(planned, limits))
            if limits and limits.time_min_is_soft:
                background.read_limits_soon()

    def _size_waiting_jobs(
        self, jobs: list[QueuedJob], monitor: QueueMonitor, harmed: set[int], seen_at: float
    ) -> None:
        late = self._late_sizing
        late.note_changes_by_people(jobs, harmed)
        with self._problems.catching("early ingest"):
            self._early_ingest.follow(jobs, {job.marker.family for job in late.candidates(jobs)}, monitor.config)
        # It shares a rate limit with the rescues, so it gets only what they leave of this cycle.
        until = time.monotonic() + seen_at + monitor.settings.interval - time.time()
        with self._problems.catching("sizing"):
            late.size([job for job in jobs if job.marker.lent or job.marker.family not in harmed], until)
            self._unanswered.lend(monitor.unmarked)

    def _stop(self, monitor: QueueMonitor, background: Background) -> None:
        with suppress(OSError):
            publish(self._state.heartbeat, replace(self._heartbeat, fresh_until=0))
            list_near_limit(self._state, (), 0)
        self._journal.close()
        try:
            if not background.other_guardian_acts:
                restored, refusals = restore_all(self._state, "the guardian stopped", monitor.look())
                if not refusals:
                    self._state.near_limit.unlink(missing_ok=True)
                log.info("stopping; restored %d jobs", restored)
                self._raise_first(refusals)
        finally:
            background.hand_over()

    def _raise_first(self, refusals: list[SlurmError]) -> None:
        self._powerless |= any(isinstance(refusal, SlurmDenied) for refusal in refusals)
        if refusals:
            raise SlurmfitError(f"Slurm refused a change, {refusals[0]}")
