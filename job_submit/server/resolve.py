"""Fills in Slurm's defaults, which are not yet applied when the hook runs."""

import re
from functools import lru_cache

from feature_store.features.families import identify, size_hints_in
from feature_store.features.names import MAX_COMMAND_LENGTH
from feature_store.marker import find_marker
from feature_store.request import Request
from feature_store.slurm.limits import Partition, SiteLimits
from feature_store.units import MINUTE
from job_submit.policy.reasons import Reason
from job_submit.policy.traits import ASKS_REQUEUE, traits_of_name
from job_submit.server.protocol import UNSET, HookRequest, text_of

_ARRAY_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?")
_OPT_OUT = re.compile(r"\bslurmfit[=: ]off\b", re.IGNORECASE)
_LONGEST_TEXT = 255
_MOST_TASKS = 4_000_001


def resolve(hook: HookRequest, limits: SiteLimits | None, cluster: str) -> Request:
    user, name, comment = text_of(hook.user), text_of(hook.name).strip(), text_of(hook.comment)
    account = text_of(hook.account or hook.default_account).lower()
    partition, qos = text_of(hook.partition), text_of(hook.qos).lower()
    nodes = max(1, hook.nodes)
    cpus = max(nodes, hook.cpus)
    per_cpu = hook.mib_per_cpu != UNSET
    memory_mib = hook.mib_per_cpu if per_cpu else hook.mib_per_node
    time_limit_s = hook.minutes * MINUTE
    traits = _traits(hook, name, comment, limits is None or limits.requeue_by_default)
    if memory_mib == 0:
        traits.add(Reason.WHOLE_NODE_MEMORY)

    partitions = []
    if limits:
        partition = partition or limits.default_partition
        qos = qos or limits.default_qos(user, account) or text_of(hook.default_qos) or "normal"
        partitions = limits.partitions_named(partition)
    if partitions:
        if any(each.exclusive for each in partitions):
            traits.add(Reason.EXCLUSIVE)
        if hook.minutes == UNSET:
            time_limit_s = _default_time_s(partitions)
        if memory_mib == UNSET:
            memory_mib, per_cpu = _default_memory(partitions, traits)
        elif memory_mib == 0 and not per_cpu:
            memory_mib = min(kind.memory_mib for each in partitions for kind in each.nodes)
    may_spread = hook.nodes == UNSET and hook.tasks > 1
    if may_spread and any(sum(kind.count for kind in each.nodes) > 1 for each in partitions):
        traits.add(Reason.SPANS_NODES)
    identity = identify(user, name, comment, text_of(hook.script_path), text_of(hook.wrap, MAX_COMMAND_LENGTH))
    # The queue does not show what a waiting job runs, and the guardian counts it in the family of its marker.
    submitted = find_marker(hook.marker) if hook.waiting else None
    return Request(
        user=user,
        cluster=cluster,
        account=account,
        partition=partition,
        qos=qos,
        name=name,
        family=submitted.family if submitted else identity.family,
        program=identity.program,
        script=identity.script or max(0, hook.script),
        wider_family=identity.wider_family,
        nodes=nodes,
        may_spread=may_spread,
        cpus=cpus,
        asked_mib=memory_mib if memory_mib > 0 and Reason.MEMORY_PER_GPU not in traits else None,
        per_cpu=per_cpu,
        time_limit_s=time_limit_s if time_limit_s > 0 else None,
        time_by_partition=hook.minutes == UNSET and len({each.default_time_s for each in partitions}) > 1,
        time_min_s=max(0, hook.min_minutes) * MINUTE,
        size_hints=size_hints_in(comment),
        tasks=_array_tasks(hook.array) if hook.array else max(1, hook.waiting_tasks),
        throttle=_throttle(hook.array),
        threads_per_core=min((kind.threads_per_core for each in partitions for kind in each.nodes), default=1),
        traits=traits,
        waiting=hook.waiting,
    )


def _traits(hook: HookRequest, name: str, comment: str, requeue_by_default: bool) -> set[str]:
    traits = traits_of_name(name)
    traits.update(hook.traits.split())
    if comment and _OPT_OUT.search(comment):
        traits.add(Reason.OPT_OUT)
    if comment.startswith(("rule_", "group_")):
        traits.add("workflow")
    requeued = requeue_by_default if hook.requeue == UNSET else hook.requeue
    if not requeued or Reason.INTERACTIVE in traits:
        traits.add(Reason.NO_REQUEUE)
    elif hook.requeue != UNSET:
        traits.add(ASKS_REQUEUE)
    return traits


def _default_time_s(partitions: list[Partition]) -> int:
    """Which default applies depends on the partition that Slurm picks, so it is unknown unless they agree."""
    default, *others = {each.default_time_s for each in partitions}
    return UNSET if others else default or UNSET


def _default_memory(partitions: list[Partition], traits: set[str]) -> tuple[int, bool]:
    """In MiB, and whether that is per CPU. A default per GPU becomes a trait."""
    if "gres" in traits and any(each.has_gpu_default for each in partitions):
        traits.add(Reason.MEMORY_PER_GPU)
        return UNSET, False
    (mib, per_cpu), *others = {(each.default_mib, each.default_is_per_cpu) for each in partitions}
    return (UNSET, False) if others else (mib or UNSET, per_cpu)


def _throttle(indexes: str) -> int | None:
    text = indexes.partition("%")[2]
    # The module cuts a long list short, maybe within this number.
    return int(text) if text.isdecimal() and len(indexes) < _LONGEST_TEXT else None


@lru_cache(maxsize=256)
def _array_tasks(indexes: str) -> int:
    """How many tasks `1-10:2,15%2` has. The module cuts a long list short, which must not make it look small."""
    if len(indexes) >= _LONGEST_TEXT:
        return _MOST_TASKS
    ranges = _ARRAY_RANGE.findall(indexes.partition("%")[0])
    count = sum(len(range(int(first), int(last or first) + 1, int(step or 1))) for first, last, step in ranges)
    return min(max(1, count), _MOST_TASKS)
