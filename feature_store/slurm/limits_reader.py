"""Takes the snapshot of site limits from Slurm."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from glob import glob
from math import ceil, inf
from pathlib import Path

from msgspec.structs import replace

from feature_store.slurm import commands as slurm
from feature_store.slurm.billing import TresLimits, Weights
from feature_store.slurm.hard_caps import settings_against_caps
from feature_store.slurm.lending import lending_partitions, settings_against_lending
from feature_store.slurm.limits import Association, Bounds, NodeKind, Partition, RateLimit, SiteLimits
from feature_store.slurm.nodes import node_of
from feature_store.slurm.reservations import read_reservations
from feature_store.units import HOUR, parse_mib, parse_seconds, parse_tres

EPILOG_NAME, PROLOG_NAME, TASK_PROLOG_NAME = "slurmfit-epilog", "slurmfit-prolog", "slurmfit-task-prolog"
_LONGEST_WRAPPER_BYTES = 2**20
_SHARED_FIELDS = "MaxWall MaxTRES MaxTRESPerNode MaxTRESMins GrpTRES GrpTRESRunMins GrpTRESMins GrpWall"
_ASSOCIATION_FIELDS = f"Account User Partition ParentName DefaultQOS QOS {_SHARED_FIELDS}".split()
# slurmdbd stamps a change by its own clock.
_CLOCK_SKEW_S = 5
# With no Epilog a node reports a job's end before EpilogSlurmctld is over, and Slurm then does not wake its scheduler.
EMPTY_EPILOG = "/bin/true"
# Fields of a QOS, by the first release that enforces them.
_NEWER_FIELDS = {"LimitFactor": (21, 8), "MaxTRESRunMinsPU": (24, 5), "MaxTRESRunMinsPA": (24, 5)}
_PER_JOB = ("MaxTRES", "GrpTRES", "MaxTRESPU", "MaxTRESPA")
_RUNNING_MINUTES = ("GrpTRESRunMins", "MaxTRESRunMinsPU", "MaxTRESRunMinsPA")
_MINUTES = ("MaxTRESMins", *_RUNNING_MINUTES)
_KNOWN_FLAGS = frozenset(
    "DenyOnLimit EnforceUsageThreshold NoDecay NoReserve OverPartQOS PartitionMaxNodes PartitionMinNodes "
    "PartitionQOS PartitionTimeLimit Relative RequiresReservation UsageFactorSafe".lower().split()
)
_WEIGHT_UNITS = "KMGTP"


class AssociationDump:
    """A large site has tens of thousands, so they are read again only after a change in accounting, or each hour."""

    def __init__(self) -> None:
        self._records: list[dict[str, str]] = []
        self._read_at = -inf

    def records(self, cluster: str, now: float) -> list[dict[str, str]]:
        if not 0 <= now - self._read_at < HOUR or _accounts_changed_within(now - self._read_at + _CLOCK_SKEW_S):
            self._records = slurm.accounting_table("assoc", _ASSOCIATION_FIELDS, f"cluster={cluster}")
            self._read_at = now
        return self._records


def _accounts_changed_within(seconds: float) -> bool:
    with suppress(slurm.SlurmError):
        return bool(slurm.accounting_table("transactions", ["TimeStamp"], f"start=now-{ceil(seconds)}"))
    return True


def read_site_limits(now: float, associations: AssociationDump | None = None) -> SiteLimits:
    """Raises SlurmError unless every part could be read: half a snapshot would hide limits."""
    settings = slurm.settings()
    try:
        return _site_limits(settings, now, associations or AssociationDump())
    except (KeyError, ValueError) as error:
        raise slurm.SlurmError(f"cannot read the site's limits from this Slurm ({error}). Please report it.") from None


def _site_limits(settings: dict[str, str], now: float, dump: AssociationDump) -> SiteLimits:
    cluster, partitions, node_records = settings["ClusterName"], slurm.show("partition"), slurm.show("node")
    nodes = _nodes_by_partition(node_records)
    lending = set() if settings_against_lending(settings) else lending_partitions(node_records, has_prolog(settings))
    has_accounting = "slurmdbd" in settings.get("AccountingStorageType", "")
    quotas_hold_jobs = "safe" in settings.get("AccountingStorageEnforce", "")
    task_prolog = settings.get("TaskProlog", "")
    return SiteLimits(
        cluster=cluster,
        taken_at=now,
        partitions={
            record["PartitionName"]: _partition(record, settings, nodes[record["PartitionName"]], lending)
            for record in partitions
        },
        qos=_qos(settings, partitions, node_records, quotas_hold_jobs) if has_accounting else {},
        associations=_associations(dump.records(cluster, now), quotas_hold_jobs) if has_accounting else {},
        reservations=read_reservations(now, {each["PartitionName"]: each.get("Nodes", "") for each in partitions}),
        memory_scheduled="MEMORY" in settings.get("SelectTypeParameters", "").upper(),
        memory_enforced=settings.get("ConstrainRAMSpace") == "yes"
        or "overmemorykill" in settings.get("JobAcctGatherParams", "").lower(),
        sample_interval_s=slurm.sample_interval_s(settings),
        requeue_by_default=settings.get("JobRequeue", "1").lower() in ("1", "yes"),
        against_caps=tuple(settings_against_caps(settings)),
        slurm_user=slurm.slurm_user(settings),
        rate_limit=_rate_limit(settings),
        time_min_is_soft=time_min_is_soft(settings),
        epilog_installed=runs_script(settings, "EpilogSlurmctld", EPILOG_NAME),
        # The file itself may be only on the nodes.
        task_prolog_installed=task_prolog.endswith(TASK_PROLOG_NAME) or calls_script(TASK_PROLOG_NAME, task_prolog),
        federated=has_accounting
        and any(row["Federation"] for row in slurm.accounting_table("cluster", ["Federation"], f"name={cluster}")),
        takes_frequency="userspace" in settings.get("CpuFreqGovernors", "").lower(),
        nodes={record["NodeName"]: node_of(record) for record in node_records},
    )


def has_prolog(settings: dict[str, str]) -> bool:
    return runs_script(settings, "PrologSlurmctld", PROLOG_NAME)


def has_node_epilog(settings: dict[str, str]) -> bool:
    return any(key.partition("[")[0] == "Epilog" and path.startswith("/") for key, path in settings.items())


def runs_script(settings: dict[str, str], setting: str, script: str) -> bool:
    return any(calls_script(script, path) for key, path in settings.items() if key.startswith(setting))


def time_min_is_soft(settings: dict[str, str]) -> bool:
    # Older releases show the option, as they show any word, and ignore it.
    return (
        release_of(settings) >= (23, 11) and "time_min_as_soft_limit" in settings.get("SchedulerParameters", "").lower()
    )


def release_of(settings: dict[str, str]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", settings["SLURM_VERSION"])[:2]))


def _rate_limit(settings: dict[str, str]) -> RateLimit | None:
    parameters = settings.get("SlurmctldParameters", "").lower()
    given = re.findall(rf"rl_({'|'.join(RateLimit.__struct_fields__)})=(\d+)", parameters)
    return RateLimit(**{name: int(value) for name, value in given}) if "rl_enable" in parameters else None


def calls_script(script: str, pattern: str) -> bool:
    """Whether a setting names this script of ours, or a site's script that calls it."""
    for path in map(Path, glob(pattern)):  # noqa: PTH207
        with suppress(OSError), path.open("rb") as file:
            if script.encode() in file.read(_LONGEST_WRAPPER_BYTES):
                return True
    return False


def _nodes_by_partition(nodes: list[dict[str, str]]) -> defaultdict[str, Counter[tuple[int, int, int]]]:
    kinds: defaultdict[str, Counter[tuple[int, int, int]]] = defaultdict(Counter)
    for record in nodes:
        node = node_of(record)
        for partition in node.partitions:
            kinds[partition][node.memory_mib, node.cpus, int(record.get("ThreadsPerCore", 1))] += 1
    return kinds


def _seconds(text: str) -> int | None:
    return parse_seconds(text) if text[:1].isdigit() else None


def _memory_setting(prefix: str, *sources: dict[str, str]) -> tuple[int | None, bool]:
    """A DefMem or MaxMem value and whether it is per CPU, from the first source that sets one."""
    for source in sources:
        for form in ("CPU", "Node"):
            if (text := source.get(f"{prefix}Per{form}", "")).isdigit() and int(text):
                return int(text), form == "CPU"
    return None, False


def _partition(
    record: dict[str, str], settings: dict[str, str], nodes: Counter[tuple[int, int, int]], lending: set[str]
) -> Partition:
    max_mib, max_is_per_cpu = _memory_setting("MaxMem", record, settings)
    default_mib, default_is_per_cpu = _memory_setting("DefMem", record, settings)
    max_time_s = _seconds(record["MaxTime"])
    return Partition(
        bounds=Bounds(
            max_time_s=max_time_s,
            max_mib_per_cpu=max_mib if max_is_per_cpu else None,
            max_mib_per_node=None if max_is_per_cpu else max_mib,
        ),
        nodes=tuple(NodeKind(*kind, count) for kind, count in sorted(nodes.items())),
        is_default=record.get("Default") == "YES",
        default_time_s=_seconds(record["DefaultTime"]) or max_time_s,
        default_mib=default_mib,
        default_is_per_cpu=default_is_per_cpu,
        has_gpu_default="DefMemPerGPU" in record.get("JobDefaults", "") + settings.get("JobDefaults", ""),
        exclusive=record.get("OverSubscribe") == "EXCLUSIVE" or record.get("Exclusive") == "NODE",
        qos=record.get("QoS", "").replace("N/A", ""),
        weights=_weights(record, settings),
        host_list=record.get("Nodes", ""),
        nodes_lend=record["PartitionName"] in lending,
    )


def _weights(partition: dict[str, str], settings: dict[str, str]) -> Weights:
    weights = {}
    for name, text in parse_tres(partition.get("TRESBillingWeights", "").lower()).items():
        # Mem=0.25G is a quarter for each GiB. Slurm ignores a unit that is not above the resource's own.
        number, unit = re.split(r"(?=[KMGTP]|$)", text.upper())[:2]
        steps = _WEIGHT_UNITS.index(unit[0]) + 1 - 2 * name.startswith(("mem", "bb")) if unit else 0
        weights[name] = float(number) / 1024 ** max(0, steps)
    if not weights:
        return Weights(per_cpu=1)
    others = {name: weight for name, weight in weights.items() if weight and name not in ("cpu", "mem", "node")}
    gres = {name: weight for name, weight in others.items() if name.startswith("gres/")}
    return Weights(
        per_cpu=weights.get("cpu", 0),
        per_mib=weights.get("mem", 0),
        per_node=weights.get("node", 0),
        largest_only="MAX_TRES" in settings.get("PriorityFlags", "").upper(),
        all_gres=sum(weight * sum(_tres_values(name, [partition], "TRES")) for name, weight in gres.items()),
        bills_unseen=len(others) > len(gres) or bool(gres and "TRES" not in partition),
    )


def _tres_values(name: str, records: list[dict[str, str]], *fields: str) -> list[int]:
    texts = (parse_tres(record.get(field, "").lower()).get(name) for record in records for field in fields)
    return [round(parse_mib(text) if name == "mem" else parse_mib(text, "B") * 2**20) for text in texts if text]


def _bounds(records: list[dict[str, str]], quotas_hold_jobs: bool) -> Bounds:
    """The tightest limits of a QOS, or of an association and the accounts above it."""
    walls = [seconds for record in records if (seconds := _seconds(record["MaxWall"])) is not None]
    # A job's own minutes of these can be worked out. What other running jobs have taken is not known here.
    counted = {"MaxTRESMins": {"cpu", "mem", "billing"}}
    counts_other_minutes = any(
        set(parse_tres(each.get(field, ""))) - counted.get(field, {"cpu"}) for each in records for field in _MINUTES
    )
    has_allocation = any(record["GrpTRESMins"] or record["GrpWall"] for record in records)

    def lowest(name: str, *fields: str) -> int | None:
        return min(_tres_values(name, records, *fields), default=None)

    def on_minutes(name: str) -> TresLimits:
        has_quota = quotas_hold_jobs and lowest(name, "GrpTRESMins") is not None
        return TresLimits(most_minutes=lowest(name, *_MINUTES), has_quota=has_quota)

    memory = on_minutes("mem")
    billing = replace(
        on_minutes("billing"),
        most=lowest("billing", *_PER_JOB),
        most_per_node=lowest("billing", "MaxTRESPerNode"),
        least=lowest("billing", "MinTRES") or 0,
    )
    return Bounds(
        max_time_s=min(walls, default=None),
        max_cpu_minutes=lowest("cpu", *_MINUTES),
        max_mib_per_job=lowest("mem", *_PER_JOB),
        max_mib_per_node=lowest("mem", "MaxTRESPerNode"),
        min_mib_per_job=lowest("mem", "MinTRES"),
        has_time_quota=counts_other_minutes or (has_allocation and quotas_hold_jobs),
        limits_running_minutes=any(record.get(field) for record in records for field in _RUNNING_MINUTES),
        billing=billing if billing != TresLimits() else None,
        memory=memory if memory != TresLimits() else None,
    )


def _qos(
    settings: dict[str, str], partitions: list[dict[str, str]], nodes: list[dict[str, str]], quotas_hold_jobs: bool
) -> dict[str, Bounds]:
    fields = f"Name Flags UsageFactor MaxTRESPU MaxTRESPA MinTRES {_SHARED_FIELDS}".split()
    fields += [field for field, since in _NEWER_FIELDS.items() if release_of(settings) >= since]
    found = {}
    for record in slurm.accounting_table("qos", fields):
        flags = set(record["Flags"].lower().split(",")) - {""}
        if "relative" in flags:
            record = _in_absolute_terms(record, partitions, nodes)
        found[record["Name"]] = replace(
            _bounds([record], quotas_hold_jobs),
            usage_factor=max(1.0, float(record["UsageFactor"] or 1)),
            limit_factor=min(1.0, float(record.get("LimitFactor") or 1) or 1.0),
            understood=flags <= _KNOWN_FLAGS,
        )
    return found


def _in_absolute_terms(
    qos: dict[str, str], partitions: list[dict[str, str]], nodes: list[dict[str, str]]
) -> dict[str, str]:
    """A Relative QOS gives each limit on a TRES in per cent of its partition, or else of the cluster."""
    own = [each for each in partitions if each.get("QoS") == qos["Name"]][:1]
    totals = {name: sum(_tres_values(name, own or nodes, "TRES", "CfgTRES")) for name in ("cpu", "mem")}
    totals["billing"] = max(_tres_values("billing", own or partitions, "TRES"), default=0)
    return qos | {
        field: ",".join(
            f"{name}={min(100, *_tres_values(name, [qos], field)) * totals.get(name, 0) // 100}"
            for name in parse_tres(text.lower())
        )
        for field, text in qos.items()
        if "TRES" in field
    }


def _associations(records: list[dict[str, str]], quotas_hold_jobs: bool) -> dict[str, list[Association]]:
    # A user's own row shows the Max limits that it inherits, but Grp limits stay on the accounts above.
    accounts = {
        record["Account"]: record | {field: "" for field in record if field.startswith("Max")}
        for record in records
        if not record["User"]
    }
    by_user = defaultdict(list)
    for record in records:
        if not record["User"]:
            continue
        chain, name = [record], record["Account"]
        while name in accounts and len(chain) <= len(accounts):
            chain.append(accounts[name])
            name = accounts[name]["ParentName"]
        only_qos = record["QOS"] if "," not in record["QOS"] else ""
        association = Association(record["Account"], record["Partition"], record["DefaultQOS"] or only_qos)
        by_user[record["User"]].append(replace(association, bounds=_bounds(chain, quotas_hold_jobs)))
    return dict(by_user)
