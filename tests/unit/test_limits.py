import pytest
from msgspec.structs import replace

from feature_store.limits import Association, Bounds, NodeKind, Partition, Shape, SiteLimits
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
JOB = Shape("bo", "lab", "main", "normal", 1, 4)


def allowance(**changes):
    return LIMITS.allowance(replace(JOB, **changes))


def request(limits=LIMITS, **fields):
    return resolve(HookRequest(1, "1", "bo", **fields), limits, "north")[0]


def test_the_tightest_limit_counts():
    assert allowance().max_time_s == 86400
    assert allowance(user="ada").max_time_s == 600 * 60
    assert allowance(partition="main,debug").max_time_s == 1800
    assert allowance(partition="debug").max_mib_per_node == 6000
    assert allowance(partition="debug", cpus=1).max_mib_per_node == 2000


def test_memory_must_fit_on_enough_of_the_nodes():
    assert allowance().max_mib_per_node == 512_000
    assert allowance(nodes=2).max_mib_per_node == allowance(constrained=True).max_mib_per_node == 64_000
    assert allowance(constrained=True, cpus=1).max_mib_per_cpu == 32_000
    assert allowance(nodes=12, cpus=12).max_mib_per_node == 0


@pytest.mark.parametrize("changes", [{"partition": "new"}, {"qos": "new"}])
def test_what_the_snapshot_lacks_is_unknown(changes):
    assert allowance(**changes) is None


def test_unset_values_take_the_partitions_defaults_if_those_agree():
    assert (request().memory_mib, request().per_cpu, request().time_limit_s) == (500, True, 3600)
    assert (request(partition="debug").memory_mib, request(partition="debug").per_cpu) == (4000, False)
    assert (request(partition="main,debug").memory_mib, request(partition="main,debug").time_limit_s) == (None, None)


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
