from itertools import product
from math import ceil, floor, inf

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import convert
from msgspec.structs import replace

from feature_store.request import Request
from feature_store.slurm.billing import TresLimits, Weights
from feature_store.slurm.hard_caps import settings_against_caps
from feature_store.slurm.limits import (
    Allowance,
    Association,
    Bounds,
    NodeKind,
    Partition,
    SiteLimits,
    time_to_next,
)
from job_submit.server.protocol import HookRequest
from job_submit.server.resolve import resolve

NODES = (NodeKind(64_000, 32, 2, 10), NodeKind(512_000, 64, 1, 1))
LIMITS = SiteLimits(
    "north",
    0,
    {
        "main": Partition(Bounds(max_time_s=86400), NODES, True, 3600, 500, True),
        "debug": Partition(Bounds(max_time_s=1800, max_mib_per_cpu=2000), NODES, False, 1800, 4000, qos="small"),
    },
    {"normal": Bounds(), "small": Bounds(max_mib_per_job=6000)},
    {"ada": [Association("lab", bounds=Bounds(max_cpu_minutes=2400))]},
)
JOB = Request(user="bo", account="lab", partition="main", qos="normal", cpus=4)


def allowance(**changes):
    return LIMITS.allowance(replace(JOB, **changes))


def request(limits=LIMITS, **fields):
    return resolve(HookRequest(1, "1", "bo", **fields), limits, "north")


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"TaskPlugin": "task/affinity"}, "task/cgroup"),
        ({"ConstrainRAMSpace": "no"}, "ConstrainRAMSpace"),
        ({"ConstrainSwapSpace": "no"}, "swaps"),
        ({"AllowedSwapSpace": "10.0%"}, "swaps"),
        ({"AllowedRAMSpace": "110.0%"}, "throttles"),
        ({"JobAcctGatherParams": "NoShared,OverMemoryKill"}, "OverMemoryKill"),
        ({"VSizeFactor": "110 percent"}, "VSizeFactor"),
        ({"SlurmctldParameters": "enable_stepmgr"}, "enable_stepmgr"),
    ],
)
def test_each_setting_that_keeps_a_cap_from_killing_is_named(change, word):
    sound = {"TaskPlugin": "cgroup,affinity", "ConstrainRAMSpace": "yes", "ConstrainSwapSpace": "yes"}
    (found,) = settings_against_caps(sound | change)
    assert word in found


def test_a_reservation_concerns_the_partitions_on_its_nodes_or_all_if_it_is_new():
    known = {100: frozenset({"debug"}), 900: frozenset({"main"})}
    assert [time_to_next(known, names, 10, (100, 900)) for names in ("main", "debug,main", "gpu")] == [890, 90, inf]
    assert time_to_next(known, "main", 10, (50,)) == 40


def test_the_tightest_limit_counts():
    assert allowance().max_time_s == 86400
    assert allowance(user="ada").max_time_s == 600 * 60
    assert allowance(partition="main,debug", time_limit_s=600).max_time_s == 1800
    assert allowance(partition="debug").max_mib_per_node == 6000
    assert allowance(partition="debug", cpus=1).max_mib_per_node == 2000


def test_a_job_is_kept_to_the_partitions_that_it_can_use():
    found = allowance(partition="main,debug", time_limit_s=7200)
    assert (found.min_time_s, found.max_time_s) == (1860, 86400)


@pytest.mark.parametrize(("fields", "admitted"), [({}, True), ({"minutes": 0}, False), ({"minutes": 2000}, False)])
def test_partitions_with_different_default_times_admit_a_job_that_names_no_time(fields, admitted):
    hook = HookRequest(1, "1", "bo", partition="debug,main", mib_per_node=1000, **fields)
    job = resolve(hook, LIMITS, "north")
    found = LIMITS.allowance(job)
    assert found.admits(job) == admitted
    assert (found.min_mib_per_job, found.max_mib_per_node) == (0, 2000)


def test_a_loan_is_measured_against_the_smallest_node_that_could_hold_the_request():
    assert [allowance(asked_mib=mib).node_mib for mib in (None, 64_000, 65_000)] == [64_000, 64_000, 512_000]
    assert allowance(asked_mib=20_000, per_cpu=True).node_mib == 512_000


@pytest.mark.parametrize(
    ("nodes", "tasks", "kinds", "spans"),
    [(-1, 4, NODES, True), (1, 4, NODES, False), (-1, 1, NODES, False), (-1, 4, NODES[1:], False)],
)
def test_several_tasks_may_span_nodes_unless_one_is_named_or_there_is_no_other(nodes, tasks, kinds, spans):
    limits = replace(LIMITS, partitions={"main": replace(LIMITS.partitions["main"], nodes=kinds)})
    request = resolve(HookRequest(2, "1", "bo", nodes=nodes, cpus=4, tasks=tasks), limits, "north")
    assert ("spans_nodes" in request.traits) == spans


def test_nodes_lend_only_if_they_do_in_every_partition_that_the_job_can_use():
    limits = replace(
        LIMITS, partitions=LIMITS.partitions | {"main": replace(LIMITS.partitions["main"], nodes_lend=True)}
    )
    either = replace(JOB, partition="main,debug")
    assert limits.allowance(JOB).nodes_lend
    assert limits.allowance(replace(either, time_limit_s=7200)).nodes_lend
    assert not limits.allowance(replace(either, time_limit_s=600)).nodes_lend
    assert not limits.allowance(either).nodes_lend


def test_memory_must_fit_on_enough_of_the_nodes():
    assert allowance().max_mib_per_node == 512_000
    assert allowance(nodes=2).max_mib_per_node == allowance(traits={"constrained"}).max_mib_per_node == 64_000
    assert allowance(traits={"constrained"}, cpus=1).max_mib_per_cpu == 32_000
    assert allowance(nodes=12, cpus=12).max_mib_per_node == 0


@pytest.mark.parametrize("changes", [{"partition": "new"}, {"qos": "new"}])
def test_what_the_snapshot_lacks_is_unknown(changes):
    assert allowance(**changes) is None


def test_unset_values_take_the_partitions_defaults_if_those_agree():
    assert (request().asked_mib, request().per_cpu, request().time_limit_s) == (500, True, 3600)
    assert (request(partition="debug").asked_mib, request(partition="debug").per_cpu) == (4000, False)
    assert (request(partition="main,debug").asked_mib, request(partition="main,debug").time_limit_s) == (None, None)


def test_one_partition_with_whole_nodes_or_a_default_per_gpu_is_enough():
    special = replace(LIMITS.partitions["main"], exclusive=True, has_gpu_default=True)
    limits = replace(LIMITS, partitions=LIMITS.partitions | {"gpu": special})
    assert request(limits, traits="gres").traits == {"gres"}
    either = request(limits, partition="gpu,main", traits="gres")
    assert (either.traits, either.memory_mib) == ({"gres", "exclusive", "memory_per_gpu"}, None)


def test_a_site_that_does_not_requeue_makes_jobs_no_requeue_unless_they_ask():
    limits = replace(LIMITS, requeue_by_default=False)
    assert "no_requeue" in request(limits).traits
    assert "no_requeue" not in request(limits, requeue=1).traits


@pytest.mark.parametrize(("array", "tasks"), [("1-10:2%2", 5), ("0,5,7-9", 5), ("1," * 200, 4_000_001)])
def test_an_array_counts_once_for_each_task(array, tasks):
    assert request(array=array).tasks == tasks


WEIGHTS = Weights(per_cpu=1, per_mib=1 / 1024)


def billed(weights=WEIGHTS, threads=1, bounds=None, **limits):
    partition = Partition(Bounds(), (NodeKind(512_000, 32, threads, 10),), weights=weights)
    return SiteLimits("north", 0, {"main": partition}, {"normal": bounds or Bounds(billing=TresLimits(**limits))})


def memory_room(limits, mib=4096, **changes):
    found = limits.allowance(replace(JOB, asked_mib=mib, time_limit_s=3600, **changes))
    return ceil(found.min_mib_per_job), floor(found.max_mib(changes.get("per_cpu", False)))


def test_a_raise_leaves_room_for_what_the_hook_cannot_count():
    gpus = billed(replace(WEIGHTS, all_gres=8), most=20)
    assert memory_room(gpus) == (0, 17 * 1024 - 1)
    assert memory_room(gpus, traits={"gres"}) == (0, 9 * 1024 - 1)
    assert memory_room(billed(most=20, threads=2), 1024, cpus=1, per_cpu=True) == (0, 19 * 512 - 1)
    assert memory_room(billed(most=60), cpus=40, may_spread=True) == (0, 21 * 512 - 1)


def test_memory_stays_as_asked_where_the_bill_may_or_may_not_fit():
    assert memory_room(billed(replace(WEIGHTS, all_gres=80), most=20), traits={"gres"}) == (4096, 4096)
    assert memory_room(billed(replace(WEIGHTS, bills_unseen=True), most=20)) == (4096, 4096)
    assert memory_room(billed(has_quota=True)) == (4096, 4096)
    assert memory_room(billed(replace(WEIGHTS, largest_only=True), has_quota=True), 1000) == (0, 4096)
    assert memory_room(billed(Weights(per_cpu=1, bills_unseen=True), most=20, has_quota=True)) == (0, 512_000)


def test_nothing_is_raised_under_a_qos_that_is_not_understood():
    found = billed(bounds=Bounds(understood=False)).allowance(replace(JOB, asked_mib=4096, time_limit_s=3600))
    assert (found.max_mib_per_node, found.max_time_s) == (4096, 3600)


@given(
    weights=st.builds(Weights, *[st.sampled_from([0, 0.001, 0.1, 0.25, 1, 3])] * 3, st.booleans(), st.just(8)),
    limits=st.fixed_dictionaries({}, optional={"most": st.integers(0, 999), "most_minutes": st.integers(0, 99_999)}),
    mib=st.integers(1, 3000),
    minutes=st.integers(1, 100),
    gres_bill=st.integers(0, 8),
)
def test_no_change_within_the_allowance_alters_whether_slurm_takes_the_job(weights, limits, mib, minutes, gres_bill):
    def taken(mib, minutes):
        terms = [JOB.cpus * weights.per_cpu, mib * weights.per_mib, weights.per_node, gres_bill]
        bill = int(max(terms) if weights.largest_only else sum(terms))
        return bill <= limits.get("most", inf) and bill * minutes <= limits.get("most_minutes", inf)

    site, job = billed(weights, **limits), replace(JOB, traits={"gres"} if gres_bill else set())
    found = site.allowance(replace(job, asked_mib=mib, time_limit_s=60 * minutes))
    if mib <= found.max_mib_per_node and 60 * minutes <= found.max_time_s:
        times = [minutes] if found.has_time_quota else [1, floor(min(found.max_time_s / 60, 10**6))]
        for changed in product([max(1, ceil(found.min_mib_per_job)), floor(found.max_mib_per_node)], times):
            assert taken(*changed) == taken(mib, minutes)
    if taken(mib, minutes):
        restoring = site.allowance(job)
        assert restoring.max_mib_per_node >= mib
        assert restoring.max_time_s >= 60 * minutes


def test_a_snapshot_from_before_billing_was_read_still_serves():
    nodes = [{"memory_mib": 1000, "cpus": 4, "threads_per_core": 1, "count": 1}]
    old = {"cluster": "north", "taken_at": 0, "partitions": {"main": {"bounds": {}, "nodes": nodes}}}
    limits = convert(old | {"qos": {"normal": {"max_time_s": 60}}}, SiteLimits)
    assert limits.allowance(JOB) == Allowance(60, 1000, 250, node_mib=1000)
