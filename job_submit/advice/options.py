"""Splits sbatch's and srun's words into options, as those programs do."""

import re
from collections.abc import Sequence
from getopt import GetoptError, getopt

from feature_store.errors import SlurmfitError

Options = dict[str, str]
# The long options of Slurm 22.05 to 26.05. One that ends in = needs a value, and one that ends in ? may have one.
_SHARED = """account= acctg-freq= autocomplete= bb= bbf= begin= chdir= cluster= cluster-constraint= clusters= comment=
consolidate-segments constraint= container= container-id= container-type= context= contiguous core-spec=
cores-per-socket= cpu-freq= cpus-per-gpu= cpus-per-task= deadline= delay-boot= dependency= distribution= error=
exclude= exclusive? export= extra= extra-node-info= gid= gpu-bind= gpu-freq= gpus= gpus-per-node= gpus-per-socket=
gpus-per-task= gres= gres-flags= help hint= hold input= job-name= licenses= mail-type= mail-user= mcs-label= mem=
mem-bind= mem-per-cpu= mem-per-gpu= mem-update= mincpus= network= nice? no-kill? nodefile= nodelist= nodes= ntasks=
ntasks-per-core= ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= ntasks-per-tres= oom-kill-step? open-mode=
output= overcommit oversubscribe parsable partition= power= predict-time prefer= priority= profile= propagate? qos=
quiet reboot reservation= resources= resv-ports? segment= signal= sockets-per-node= spread-job spread-segments stepmgr
switches= tasks-per-node= test-only thread-spec= threads-per-core= time= time-min= tmp= tres-bind= tres-per-task= uid=
usage use-min-nodes verbose version wckey= """
_LONG = {
    "sbatch": _SHARED
    + """array= batch= export-file= external get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue requeue wait
    wait-all-nodes= wrap=""",
    "srun": _SHARED
    + """accel-bind= async bcast? bcast-exclude= compress? cpu-bind= cpu_bind= debugger-test disable-status epilog=
    exact external-launcher? het-group= ignore-signals= immediate? interactive jobid= kill-on-bad-exit? label mpi=
    msg-timeout= multi-prog no-allocate overlap? pack-group= preserve-env prolog= pty? quit-on-interrupt relative=
    send-libs? slurmd-debug= task-epilog= task-prolog= threads= treewidth= unbuffered wait= wait-for-children whole
    x11?""",
}
_SHARED_SHORT = "A:b:B:c:C:d:D:e:F:G:hHi:J:kL:m:M:n:N:o:Op:q:QsS:t:vVw:x:"
_SHORT = {"sbatch": _SHARED_SHORT + "a:W", "srun": _SHARED_SHORT + "EIKlr:T:uW:XZ"}
_OTHER_NAMES = {
    "A": "account",
    "c": "cpus-per-task",
    "G": "gpus",
    "J": "job-name",
    "n": "ntasks",
    "N": "nodes",
    "O": "overcommit",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "tasks-per-node": "ntasks-per-node",
}


def split_options(words: Sequence[str], program: str = "sbatch") -> tuple[Options, list[str]]:
    """Options by their long names, and the words after them. Raises GetoptError."""
    known = _LONG[program].split()
    try:
        try:
            return _split(words, _SHORT[program], known)
        except GetoptError:
            return _split(words, _SHORT[program], known + _site_options(program, known))
    except GetoptError as error:
        raise GetoptError(error.msg.replace("requires argument", "needs a value"), error.opt) from None


def _split(words: Sequence[str], short: str, long: list[str]) -> tuple[Options, list[str]]:
    # getopt has no optional values. None of them matters to a forecast, so they are dropped.
    optional = [f"--{name}" for name in long if name.endswith("?")]

    def without_optional_value(word: str) -> str:
        name = word.partition("=")[0]
        if name[:2] == "--" and f"{name[2:]}=" not in long and any(each.startswith(name) for each in optional):
            return name
        return re.sub("^(-[EHlOQsuvXZ]*[kIK]).+", r"\1", word)

    pairs, rest = getopt([without_optional_value(word) for word in words], short, [each.rstrip("?") for each in long])
    named = [(name.lstrip("-"), value) for name, value in pairs]
    return {_OTHER_NAMES.get(name, name): value for name, value in named}, list(words[len(words) - len(rest) :])


def _site_options(program: str, known: list[str]) -> list[str]:
    """Plugins and newer releases add options, which the program lists if this host has it."""
    from feature_store.slurm import commands as slurm

    try:
        text = slurm.run(program, "--help", timeout_s=3)
    except SlurmfitError:
        return []
    names = {each.rstrip("=?") for each in known}
    listed = dict(re.findall(r"^ +(?:-\w, +)?--([\w-]+)(\[?=?)", text, re.MULTILINE))
    return [name + ("?" if "[" in mark else mark) for name, mark in listed.items() if name not in names]
