"""Fills in Slurm's defaults, which are not yet applied when the hook runs."""

import re
from functools import lru_cache

from feature_store.families import family_of
from feature_store.limits import Allowance, Shape, SiteLimits
from feature_store.units import MINUTE
from job_submit.policy.reasons import Reason
from job_submit.policy.request import Request, traits_of_name
from job_submit.policy.rules import Subject
from job_submit.server.protocol import UNSET, HookRequest, text_of

_ARRAY_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?")
_OPT_OUT = re.compile(r"\bslurmfit[=: ]off\b", re.IGNORECASE)
_LONGEST_TEXT = 255
_MOST_TASKS = 4_000_001


def resolve(
    hook: HookRequest, limits: SiteLimits | None, cluster: str
) -> tuple[Request, Subject, Allowance | None, str]:
    """Also gives the job's comment."""
    user, name, comment = text_of(hook.user), text_of(hook.name).strip(), text_of(hook.comment)
    account = text_of(hook.account or hook.default_account).lower()
    partition, qos = text_of(hook.partition), text_of(hook.qos).lower()
    nodes = max(1, hook.nodes)
    cpus = max(nodes, hook.cpus)
    traits = {*hook.traits.split(), *traits_of_name(name)}
    per_cpu = hook.mib_per_cpu != UNSET
    memory_mib: int | None = hook.mib_per_cpu if per_cpu else hook.mib_per_node
    time_limit_s: int | None = hook.minutes * MINUTE
    if comment and _OPT_OUT.search(comment):
        traits.add(Reason.OPT_OUT)
    if comment.startswith(("rule_", "group_")):
        traits.add("workflow")
    if memory_mib == 0:
        traits.add(Reason.WHOLE_NODE_MEMORY)
    if (
        hook.requeue == 0
        or Reason.INTERACTIVE in traits
        or (hook.requeue == UNSET and limits and not limits.requeue_by_default)
    ):
        traits.add(Reason.NO_REQUEUE)

    allowance = None
    if limits:
        partition = partition or limits.default_partition
        qos = qos or limits.default_qos(user, account) or text_of(hook.default_qos) or "normal"
        may_spread = hook.nodes == UNSET and hook.tasks > 1
        allowance = limits.allowance(
            Shape(user, account, partition, qos, nodes, cpus, "constrained" in traits, may_spread)
        )
    if limits and allowance:
        partitions = [limits.partitions[each] for each in partition.split(",")]
        first = partitions[0]
        for each in partitions:
            if each.exclusive:
                traits.add(Reason.EXCLUSIVE)
        # Which default applies depends on the partition that Slurm picks, unless they agree.
        if hook.minutes == UNSET and all(each.default_time_s == first.default_time_s for each in partitions):
            time_limit_s = first.default_time_s
        if memory_mib == UNSET and "gres" in traits and any(each.has_gpu_default for each in partitions):
            traits.add(Reason.MEMORY_PER_GPU)
        elif memory_mib == UNSET and len({(each.default_mib, each.default_is_per_cpu) for each in partitions}) == 1:
            memory_mib, per_cpu = first.default_mib, first.default_is_per_cpu
        elif memory_mib == 0 and not per_cpu:
            memory_mib = min(kind.memory_mib for each in partitions for kind in each.nodes)
    if Reason.MEMORY_PER_GPU in traits or not memory_mib or memory_mib < 0:
        memory_mib = None
    request = Request(
        user,
        name,
        family_of(user, name, comment),
        nodes,
        cpus,
        memory_mib,
        per_cpu,
        time_limit_s if time_limit_s and time_limit_s > 0 else None,
        max(0, hook.min_minutes) * MINUTE,
        _array_tasks(hook.array) if hook.array else 1,
        frozenset(traits),
    )
    return request, Subject(cluster, partition, account, qos, user, name), allowance, comment


@lru_cache(maxsize=256)
def _array_tasks(indexes: str) -> int:
    """How many tasks `1-10:2,15%2` has. The module cuts a long list short, which must not make it look small."""
    if len(indexes) >= _LONGEST_TEXT:
        return _MOST_TASKS
    ranges = _ARRAY_RANGE.findall(indexes.partition("%")[0])
    count = sum(len(range(int(first), int(last or first) + 1, int(step or 1))) for first, last, step in ranges)
    return min(max(1, count), _MOST_TASKS)
