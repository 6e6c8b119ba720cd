import gzip
import json

import pytest

from feature_store.readers.parquet import write_parquet
from feature_store.records import detail_of
from tests.support.exports import SACCT, read

TWO = "cpu=4,gres/gpu:a100=2,gres/gpu=2,mem=8G"
IDLE = "cpu=00:00:01,gres/gpumem=0,gres/gpuutil=0,mem=1M"
BUSY = "gres/gpumem=3G,gres/gpuutil=100,mem=1G"


def read_job(tres, *steps, nodes=1, minutes=40, column="TRESUsageInTot"):
    """Each step is its name, first minute, minutes, tasks and usage."""
    lines = [
        f"JobID|User|State|Start|ElapsedRaw|NNodes|NTasks|AllocTRES|{column}",
        f"1|ada|COMPLETED|2025-03-03T08:00:00|{60 * minutes}|{nodes}||{tres}|",
    ]
    for name, start, length, tasks, usage in steps:
        lines.append(f"1.{name}||COMPLETED|2025-03-03T08:{start:02}:00|{60 * length}|1|{tasks}|{tres}|{usage}")
    (run,) = read("\n".join(lines) + "\n").runs
    return run


def figures(run):
    return run.gpus, run.gpu_utilisation, run.gpu_memory_mib


@pytest.mark.parametrize(
    ("tres", "gpus"),
    [(TWO, 2), ("gres/gpu:a100=2,gres/gpu:v100=1", 3), ("gres/gpumem=4G,gres/gpuutil=100,gres/shard=2", 0), ("", 0)],
)
def test_gpus_are_counted_once(tres, gpus):
    assert figures(read_job(tres)) == (gpus, None, None)


@pytest.mark.parametrize(
    ("steps", "utilisation", "memory_mib"),
    [
        ([("batch", 0, 40, 1, BUSY)], 0.5, 3072),
        ([("batch", 0, 40, 1, IDLE)], 0, 0),
        ([("batch", 0, 40, 1, "gres/gpumem=1048576,gres/gpuutil=230")], 1, 1),
        ([("batch", 0, 40, 1, IDLE), ("0", 0, 10, 1, BUSY), ("1", 10, 10, 1, BUSY)], 0.25, 3072),
        ([("batch", 0, 40, 1, IDLE), ("0", 0, 40, 1, BUSY), ("1", 0, 40, 1, BUSY)], 1, 6144),
        ([("batch", 0, 40, 1, "mem=1G"), ("extern", 0, 40, 1, IDLE)], None, None),
        ([("batch", 0, 40, 1, IDLE), ("0", 0, 40, 1, "")], None, None),
        ([("batch", 0, 40, 1, "gres/gpumem=3G,gres/gpuutil=1+")], None, 3072),
    ],
)
def test_use_comes_from_the_steps(steps, utilisation, memory_mib):
    assert figures(read_job(TWO, *steps)) == (2, utilisation, memory_mib)


@pytest.mark.parametrize("column", ["TRESUsageInAve", "TRESUsageInMax"])
def test_a_figure_of_one_task_needs_the_number_of_tasks(column):
    assert figures(read_job(TWO, ("0", 0, 40, 2, BUSY), column=column)) == (2, 1, 6144)
    assert figures(read_job(TWO, ("0", 0, 40, "", BUSY), column=column)) == (2, None, None)


@pytest.mark.parametrize(
    ("tres", "options"),
    [("gres/gpu:a100_1g.5gb=1,gres/gpu=1", {}), (TWO, {"nodes": 2}), (TWO, {"minutes": 0}), ("cpu=4", {})],
)
def test_zeros_that_measure_nothing_are_unknown(tres, options):
    assert figures(read_job(tres, ("batch", 0, 40, 1, IDLE), **options))[1:] == (None, None)


def test_json_has_the_same_figures():
    jobs = json.loads(gzip.decompress((SACCT / "recorded/26.05-cgroup/sacct.json.gz").read_bytes()))["jobs"]
    job = next(job for job in jobs if job["steps"] and job["allocation_nodes"] == 1)
    step = job["steps"][0]
    job["steps"], job["time"]["elapsed"], step["time"]["elapsed"] = [step], 600, 600
    job["tres"]["allocated"].append({"type": "gres", "name": "gpu", "id": 1001, "count": 2})
    step["tres"]["requested"]["total"] += [
        {"type": "gres", "name": "gpumem", "id": 1002, "count": 3 * 2**30},
        {"type": "gres", "name": "gpuutil", "id": 1003, "count": 100},
    ]
    assert list(map(figures, read(json.dumps({"jobs": [job]})).runs)) == [(2, 0.5, 3072)]


def test_parquet_keeps_them_and_a_copy_that_has_them_ranks_higher(tmp_path):
    run = read_job(TWO, ("batch", 0, 40, 1, BUSY))
    write_parquet([run], tmp_path / "runs.parquet")
    assert read((tmp_path / "runs.parquet").read_bytes()).runs == [run]
    assert detail_of(run) > detail_of(read_job(TWO, ("batch", 0, 40, 1, "mem=1G")))


@pytest.mark.parametrize(
    ("kind", "is_slice"),
    [
        *((kind, True) for kind in ("a100_3g", "1g.10gb", "h100_2g_20gb", "1g10gb", "A100-MIG", "h100_1c.3g.40gb")),
        *((kind, False) for kind in ("a100_80g", "v100-32g", "a100_40gb", "gtx1060_6gb", "a10g", "mi250")),
    ],
)
def test_slices_are_told_from_whole_gpus(kind, is_slice):
    assert read_job(f"gres/gpu:{kind}=1", ("batch", 0, 40, 1, IDLE)).gpu_utilisation == (None if is_slice else 0)


@pytest.mark.parametrize(
    ("percent", "memory", "expected"),
    [
        ("0.00M", "3G", (None, 3072)),
        ("0.10K", "3G", (0.51, 3072)),
        ("18446744073709551614", "3G", (None, 3072)),
        ("-1", "3G", (None, 3072)),
        ("100", "64T", (0.5, None)),
        ("100", "16.00E", (0.5, None)),
    ],
)
def test_a_figure_that_says_nothing_costs_only_itself(percent, memory, expected):
    run = read_job(TWO, ("batch", 0, 40, 1, f"gres/gpumem={memory},gres/gpuutil={percent},mem=1G"))
    assert (run.gpu_utilisation, run.gpu_memory_mib, run.peak_memory_mib) == (*expected, 1024)


def test_a_step_on_one_node_says_nothing_of_the_others_gpus():
    assert figures(read_job(TWO, ("0", 0, 40, 1, IDLE), nodes=2)) == (2, None, None)
