"""Every configuration key, defined once. The sample file and the reference are generated from here."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from feature_store.resource import MEMORY, Resource
from feature_store.units import DAY, HOUR, MINUTE

Mode = Literal["off", "shadow", "enforce"]
Port = Annotated[int, Meta(ge=1, le=65535)]
Count = Annotated[int, Meta(ge=1)]


class Mib(int):
    """Written as a size, such as "256M"."""


class Seconds(int):
    """Written as a duration, such as "00:05:00"."""


class SampleSeconds(Seconds):
    """Here a bare number is seconds, as in Slurm's JobAcctGatherFrequency."""


class Retention(Seconds):
    """How long data is kept. Written with its days spelt out, such as "400 days", since a misreading deletes data."""


def _doc(text: str, ge: float | None = None, le: float | None = None) -> Meta:
    return Meta(description=text, ge=ge, le=le)


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Memory(Section, frozen=True):
    cap: Annotated[bool, _doc("Lower memory requests that are too large.")] = True
    raise_: Annotated[bool, _doc("Raise the memory of jobs whose kind runs out of it.")] = field(
        default=True, name="raise"
    )
    lend: Annotated[bool, _doc("Make loans, and no hard caps, where the nodes can lend.")] = True
    floor: Annotated[Mib, _doc("Never cap below this, per node.")] = Mib(256)
    max_cut: Annotated[float, _doc("Largest share of a request that a cap may take.", ge=0, le=1)] = 0.98
    max_raise: Annotated[float, _doc("Largest factor by which to raise a request.", ge=1, le=100)] = 2.0
    size_classes: Annotated[
        int,
        _doc("Round caps up to this many sizes, learnt from history, that divide the nodes. 0 is off.", ge=0, le=32),
    ] = 0
    max_killed: Annotated[float, _doc("Share of jobs that a cap may send to a rerun.", ge=0, le=1)] = 0.005
    max_core_hours_lost: Annotated[float, _doc("Share of core-hours that kills and pauses may take.", ge=0, le=1)] = (
        0.03
    )


class Time(Section, frozen=True):
    cap: Annotated[bool, _doc("Lower time limits that are too long.")] = True
    raise_: Annotated[bool, _doc("Raise the limit of jobs whose kind times out.")] = field(default=True, name="raise")
    soft: Annotated[
        bool, _doc("Where Slurm has time_min_as_soft_limit, plan with the estimate and leave the limit alone.")
    ] = True
    floor: Annotated[Seconds | None, _doc("Never go below this. Unset: a minute for a plan, and five for a cap.")] = (
        None
    )
    max_cut: Annotated[float, _doc("Largest share of a request that a cap may take.", ge=0, le=1)] = 1.0
    max_raise: Annotated[float, _doc("Largest factor by which to raise a request.", ge=1, le=100)] = 1.5
    max_extended: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        _doc("Share of jobs that may outrun a lowered time. Unset: 0.5 where time is planned, and else 0.3."),
    ] = None

    # A job that outruns a plan just runs on, while one that reaches a cap needs the guardian.
    def floor_s(self, planned: bool) -> int:
        return max(MINUTE, (1 if planned else 5) * MINUTE if self.floor is None else self.floor)

    def least_s(self, asked_s: float, planned: bool) -> float:
        return max(self.floor_s(planned), asked_s * (1 - self.max_cut))

    def budget(self, time_min_is_soft: bool) -> float:
        default = 0.5 if self.soft and time_min_is_soft else 0.3
        return default if self.max_extended is None else self.max_extended


class Energy(Section, frozen=True):
    mode: Annotated[
        Mode, _doc("off, shadow (record the choice only) or enforce. It goes no further than the top-level mode.")
    ] = "off"
    max_slowdown: Annotated[
        float, _doc("Share by which a lower frequency may lengthen a run, such as 0.05 for 5%.", ge=0, le=1)
    ] = 0.05


class Exempt(Section, frozen=True):
    interactive: Annotated[bool, _doc("srun and salloc, which cannot be rerun.")] = True
    ondemand: Annotated[bool, _doc("Open OnDemand sessions.")] = True
    recurring: Annotated[bool, _doc("scrontab entries, which one decision would bind for good.")] = True
    heterogeneous: Annotated[bool, _doc("Heterogeneous jobs.")] = True
    reservation: Annotated[bool, _doc("Jobs in a reservation.")] = True
    whole_node_memory: Annotated[bool, _doc("--mem=0.")] = True
    exclusive: Annotated[bool, _doc("--exclusive, and exclusive partitions.")] = True
    memory_per_gpu: Annotated[bool, _doc("--mem-per-gpu. If false, only their time is changed.")] = True
    script_memory: Annotated[bool, _doc("Hard caps and raises for scripts with a memory figure, such as -Xmx.")] = True
    site_memory: Annotated[bool, _doc("Memory that the site's own job_submit.lua raised.")] = True
    site_time: Annotated[bool, _doc("A time limit that it raised. Soft time is still set.")] = True
    opt_out: Annotated[bool, _doc("Jobs whose owner opted out.")] = True
    signal: Annotated[bool, _doc("The time limit of jobs that use --signal. Soft time is still set.")] = True
    reads_end_time: Annotated[bool, _doc("The time limit of scripts that read SLURM_JOB_END_TIME.")] = True
    no_requeue: Annotated[bool, _doc("Time caps on jobs that Slurm would not requeue.")] = True


class JobSettings(Section, frozen=True, kw_only=True):
    """What a rule can override."""

    mode: Annotated[Mode, _doc("off, shadow (decide and record only) or enforce.")] = "shadow"
    require_guardian: Annotated[bool, _doc("No caps unless the guardian is alive and the epilog installed.")] = True
    assume_rerunnable: Annotated[
        bool, _doc("Jobs may get hard memory caps, and so be rerun, without --requeue. --no-requeue still wins.")
    ] = False
    control_share: Annotated[
        float, _doc("Share of jobs left untouched, so that effects can be measured.", ge=0, le=1)
    ] = 0.05
    notice: Annotated[bool, _doc("Tell the submitter what changed. Workflow managers are never told.")] = True
    min_history: Annotated[int, _doc("Finished runs that a user needs for a cap or a raise.", ge=0, le=16)] = 3
    burst: Annotated[int, _doc("Capped jobs of an unproven family that may be in the queue at once.", ge=1)] = 3
    complexity: Annotated[str | None, _doc('How run time grows with the size hints, such as "n log n / cpus".')] = None
    memory_complexity: Annotated[str | None, _doc('The same for memory, such as "n^2".')] = None
    memory: Annotated[Memory, _doc("Memory requests.")] = Memory()
    time: Annotated[Time, _doc("Time limits.")] = Time()
    energy: Annotated[Energy, _doc("A lower CPU frequency for jobs that have whole nodes.")] = Energy()
    exempt: Annotated[Exempt, _doc("What is left untouched. Set a key to false to include those jobs.")] = Exempt()

    @property
    def energy_mode(self) -> Mode:
        return self.energy.mode if self.mode == "enforce" or self.energy.mode == "off" else self.mode

    def of(self, resource: Resource) -> Memory | Time:
        return self.memory if resource is MEMORY else self.time


class Hook(Section, frozen=True):
    deadline_ms: Annotated[int, _doc("Longest wait for the server.", ge=1, le=1000)] = 20


class Guardian(Section, frozen=True):
    interval: Annotated[Seconds, _doc("Time between looks at the queue, at most a minute.")] = Seconds(10)
    backoff: Annotated[Seconds, _doc("How long a family is left alone after a kill or a rerun.")] = Seconds(HOUR)


class Ingest(Section, frozen=True):
    stale_after: Annotated[Seconds, _doc("Capping stops when ingest has not run for this long.")] = Seconds(DAY)
    retention: Annotated[
        Retention | None, _doc('Remove runs, decisions and reports older than this, such as "400 days".')
    ] = None
    report_retention: Annotated[
        Retention, _doc("Remove agents' reports, and so timelines, older than this. Runs keep their figures.")
    ] = Retention(30 * DAY)
    sample_interval: Annotated[
        Seconds | None, _doc("How often Slurm sampled memory. Unset: JobAcctGatherFrequency, or else 30 s.")
    ] = None


class Replay(Section, frozen=True):
    max_memory: Annotated[
        Mib | None, _doc("A node's memory. Unset: the largest request so far, and for loans at least 256G.")
    ] = None
    max_time: Annotated[Seconds | None, _doc("Longest raise. Unset: the longest request so far.")] = None
    cpus: Annotated[Count | None, _doc("CPUs of the simulated cluster. Unset: the most seen in use.")] = None
    memory: Annotated[Mib | None, _doc("Memory of the simulated cluster. Unset: the most seen in use.")] = None
    nodes: Annotated[Count | None, _doc("Nodes that share those evenly. Unset: one pool, with no fragmentation.")] = (
        None
    )

    @property
    def node_mib(self) -> float | None:
        return self.memory / self.nodes if self.memory and self.nodes else self.max_memory


class Advice(Section, frozen=True):
    host: Annotated[
        str, _doc("Where `slurmfit advise` listens, and users reach it. Unset, an agent tries SlurmctldHost.")
    ] = "127.0.0.1"
    port: Annotated[Port, _doc("Its port.")] = 9818
    munge_socket: Annotated[str | None, _doc("MUNGE's socket, if not the default.")] = None
    requests_per_minute: Annotated[int, _doc("Most requests from one user.", ge=1)] = 60


class Agent(Section, frozen=True):
    interval: Annotated[
        SampleSeconds, _doc("Time between samples of each job, at most ten minutes. Here a bare number is seconds.")
    ] = SampleSeconds(30)
    node: Annotated[str | None, _doc("This node's NodeName. Unset: as in Slurm's cgroups, or the short host name.")] = (
        None
    )
    spool: Annotated[str, _doc("Holds reports until the service has them. A relative path starts from state_dir.")] = (
        "agent.spool"
    )
    spool_size: Annotated[Mib, _doc("Once the spool is this large, further reports are dropped.")] = Mib(16)
    counters: Annotated[bool, _doc("Count instructions and cycles. It takes two counters from users' profilers.")] = (
        True
    )


class Digest(Section, frozen=True):
    min_gib_hours: Annotated[float, _doc("Mail users whose jobs left more memory unused than this.", ge=0)] = 500
    period: Annotated[Seconds, _doc("How far back a digest looks.")] = Seconds(30 * DAY)
    interval: Annotated[Seconds, _doc("Least time between two mails to one user.")] = Seconds(14 * DAY)
    opt_out: Annotated[tuple[str, ...], _doc("Users who get no mail: a list of names, or patterns with * and ?.")] = ()
    template: Annotated[str | None, _doc("A Jinja2 file, whose first line is the subject. Unset: slurmfit's own.")] = (
        None
    )
    sender: Annotated[str, _doc('Such as "Research Computing <hpc@example.org>".')] = "slurmfit"
    domain: Annotated[str | None, _doc("Added to names that have none. Unset: the mail system decides.")] = None
    sendmail: Annotated[str, _doc("The program that takes the mail, unless smtp_host is set.")] = "/usr/sbin/sendmail"
    smtp_host: Annotated[str | None, _doc("An SMTP relay.")] = None
    smtp_port: Annotated[Port, _doc("Its port.")] = 25
    smtp_starttls: Annotated[bool, _doc("Use TLS, and check the relay's certificate.")] = False
    smtp_user: Annotated[str | None, _doc("Log in as this user, which needs smtp_starttls.")] = None
    smtp_password_file: Annotated[str | None, _doc("A file that holds that user's password.")] = None


class Trial(Section, frozen=True):
    period: Annotated[
        Seconds | None, _doc('Enforce in only one of each two periods of this length, such as "1-0". Unset: always.')
    ] = None


class Reporting(Section, frozen=True):
    core_hour_price: Annotated[
        Annotated[float, Meta(ge=0, le=1e9)] | None, _doc("What a core-hour is worth, to give the gain in money.")
    ] = None
    currency: Annotated[str, _doc('The unit of that price, such as "EUR".')] = ""


class Settings(JobSettings, frozen=True, kw_only=True):
    cluster: Annotated[str | None, _doc("This cluster's name in the store. Unset: Slurm's ClusterName.")] = None
    state_dir: Annotated[
        str, _doc("The journal, the server's copy of the store, and SQLite. With no file, a per-user directory.")
    ] = "/var/lib/slurmfit"
    socket: Annotated[str, _doc("Where the server listens for the hook.")] = "/run/slurmfit/hook.sock"
    socket_group: Annotated[str | None, _doc("A group of SlurmUser's. Unset: what the directory gives.")] = None
    database: Annotated[str | None, _doc('Such as "postgresql+psycopg:///slurmfit". Unset: SQLite in state_dir.')] = (
        None
    )
    metrics_port: Annotated[Port | None, _doc("Serve Prometheus metrics on this port of 127.0.0.1.")] = None
    hook: Annotated[Hook, _doc("The Lua module. Run `slurmfit setup` again after a change.")] = Hook()
    guardian: Annotated[Guardian, _doc("The guardian.")] = Guardian()
    ingest: Annotated[Ingest, _doc("Reading accounting.")] = Ingest()
    replay: Annotated[Replay, _doc("The site, as a replay sees it.")] = Replay()
    trial: Annotated[Trial, _doc("Measuring the gain that the whole queue shares.")] = Trial()
    report: Annotated[Reporting, _doc("Reports.")] = Reporting()
    advice: Annotated[Advice, _doc("The service behind predict and --predict-time.")] = Advice()
    agent: Annotated[Agent, _doc("The sampler on compute nodes, which reports to [advice].")] = Agent()
    digest: Annotated[Digest, _doc("Mail to users who waste much.")] = Digest()


Patterns = str | list[str] | None


class Match(Section, frozen=True):
    cluster: Patterns = None
    partition: Patterns = None
    account: Patterns = None
    qos: Patterns = None
    user: Patterns = None
    name: Patterns = None


# A budget is a share of the whole cluster's jobs, so a rule cannot have one of its own.
SITE_WIDE_KEYS = {
    "memory": ("max_killed", "max_core_hours_lost", "size_classes"),
    "time": ("max_extended",),
    "energy": ("max_slowdown",),
}
