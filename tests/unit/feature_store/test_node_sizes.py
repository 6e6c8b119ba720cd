import re

import pytest

from feature_store.errors import SlurmfitError
from feature_store.readers.node_sizes import read_nodes
from feature_store.slurm.nodes import Node
from tests.support.exports import read

SHOWN = """\
NodeName=n1 Arch=x86_64 CoresPerSocket=16
   CPUAlloc=4 CPUEfctv=30 CPUTot=32 CPULoad=0.51
   OS=Linux 6.1.0 #1 SMP
   RealMemory=128000 AllocMem=8192 FreeMem=90000 Sockets=2 Boards=1
   MemSpecLimit=2000
   Partitions=main,long
   Reason=was NodeName=old RealMemory=1 [root@2025-01-01T00:00:00]

NodeName=spare CoresPerSocket=1
   CPUAlloc=0 CPUTot=8 CPULoad=N/A
   RealMemory=16000 AllocMem=0

"""


@pytest.mark.parametrize(
    "text",
    [SHOWN, re.sub(r"\n +", " ", SHOWN), "\ufeff$ scontrol show nodes\r\n" + SHOWN.replace("\n", "\r\n")],
    ids=["lines", "oneliner", "pasted on Windows"],
)
def test_both_layouts_give_what_jobs_can_book(text, tmp_path):
    (path := tmp_path / "nodes.txt").write_bytes(text.encode())
    assert read_nodes(path) == {"n1": Node(30, 126000, ("main", "long")), "spare": Node(8, 16000, ())}


@pytest.mark.parametrize(
    ("text", "words"), [('{"nodes": []}', "no line that starts with NodeName="), (SHOWN[:-35], "for node 'spare'")]
)
def test_another_file_is_refused_with_the_command_that_makes_the_right_one(text, words, tmp_path):
    (path := tmp_path / "nodes.txt").write_text(text)
    with pytest.raises(SlurmfitError, match=f"{words}.* scontrol -a show nodes"):
        read_nodes(path)


@pytest.mark.parametrize(
    ("cell", "kept"), [("n[01-03],g1", "n[01-03],g1"), ("None assigned", ""), ("n[001-004,0+", ""), ("nan", "")]
)
def test_a_run_keeps_its_node_list_only_if_that_is_whole(cell, kept):
    (run,) = read(f"JobID|User|State|Start|ElapsedRaw|NodeList\n1|ada|COMPLETED|2025-03-03T08:00:00|60|{cell}\n").runs
    assert run.node_list == kept
