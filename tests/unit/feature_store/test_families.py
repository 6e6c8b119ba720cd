import random
import string
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feature_store.features.families import NO_KEY, identify, keys_of, size_hints_in
from feature_store.features.names import programs_in
from feature_store.request import Request
from tests.support.exports import read
from tests.support.runs import family_of

RUN, OTHER_RUN = "3f9c1e52-7ab4-4d1e-9c0a-5be2d8f6a713", "c81d4e2e-bcf2-41e6-869b-7df92533d2db"
HASH = "af2c41d7be0a4c6385f1e7a2d90b3c54"


def snakemake(run, rule, sample):
    wrap = f"python -m snakemake --snakefile /rna/Snakefile --target-jobs {rule}:sample={sample}"
    return f"{run} $ --parsable --job-name {run} --comment rule_{rule}_wildcards_{sample} -t 60 --wrap={wrap}"


# Each list is one family, and no two are the same. What follows $ is sbatch's command line.
FAMILIES = [
    ["align", "align_17", "align-3_(sample B)", "align2", "align $ -J align other.sh", "align $ --wrap=gzip a"],
    ['say "日本"', "say `??`"],
    ["map_reads_sample=liver", "map_reads_sample=left_kidney"],
    ["map_reads2_sample=liver"],
    ["count_sample=liver,unit=a", "count_sample=1b,unit=3"],
    ["lr=0.1_train", "lr=0.03_train"],
    ["lr=0.1_eval"],
    ["RNA_STAR__liver_", "RNA_STAR__kidney_", "RNA_STAR_(lung)", "RNA_STAR[heart]"],
    ["RNA_FASTQC__liver_"],
    ["qc__fastqc"],
    ["qc__multiqc"],
    ["nf-BWAMEM1_MEM_(liver)", "nf-BWAMEM1_MEM_(7)"],
    ["nf-BWAMEM2_MEM_(liver)"],
    [snakemake(RUN, "map", "liver"), snakemake(OTHER_RUN, "map", "kidney")],
    [snakemake(RUN, "filter_1", "liver")],
    [snakemake(RUN, "filter_2", "liver")],
    ["star_pass1", "star_pass1_17"],
    ["star_pass2"],
    ["Class2D/job010/", "Class2D/job014/"],
    ["Class3D/job021/"],
    ["cromwell_1a2b3c4d_sort", "cromwell_abcdefab_sort", "cromwell_9f3e21a_sort"],
    ["cromwell_1a2b3c4d_merge"],
    ["bl_a8Xk2z", "bl_Qm3vT9", "bl_7h2kk1"],
    ["g1204_bowtie2_ada@example.org", "g77_bowtie2_ada@example.org"],
    ["parsl.htex.block-0.1690000000.12", "parsl.htex.block-11.1700000000.5"],
    ["wrap $ -t5 --wrap=gzip run1.fq", "wrap $ --wrap cd /a; A='b c' /bin/gzip -9 b -t 1", "test $ --wrap=gzip x.a"],
    ["wrap $ --wrap=spades.py -s run1.fastq", "wrap $ --wrap=module load a && N=1 srun -n 2 python3.11 -u spades.py b"],
    ["wrap $ --wrap=samtools sort a.bam", "samtools $ --wrap=samtools sort b.bam", "17 $ --wrap=samtools sort -o c d"],
    ["wrap $ --wrap=samtools index a.bam", "wrap $ --wrap=apptainer exec -B /data bio.sif samtools index b.bam"],
    ["wrap $ --wrap=uv run fit.py", "wrap $ --wrap=torchrun --nproc 2 src/fit.py b.py", "wrap $ --wrap=./fit.py"],
    ["wrap $ --wrap=uv run plot.py"],
    ["wrap $ --wrap=R CMD BATCH fit.R", "1 $ --wrap=source env.sh; Rscript fit.R"],
    ["call_SRR1234567", "call_NA12878", "call_FFEE00112233", "call_01ARZ3NDEKTSV4RRFFQ69G5FAV", "call_1e-3"],
    ["w_" + RUN.replace("-", "_"), "w_" + OTHER_RUN],
    ["wrap $ --wrap=./solve liver", "wrap $ --wrap=./solve kidney 2>&1"],
    ["toil_job_1 $ --wrap=exec /v/_toil_worker Sort file:/s a", "toil_job_2 $ --wrap=exec _toil_worker Sort file:/t b"],
    ["toil_job_3 $ --wrap=exec /v/_toil_worker Merge file:/s c"],
    ["fold.sh", "job $ -J job -H --mem 4G -c2 /a/fold.sh b.sh", f"{RUN} $ --wait fold.sh", "tmp.kXqWzbTn $ fold.sh"],
    ["job", "job_1 $ run.sh", "job $ -H /tmp/tmpk2x9q1ab", f"job{HASH} $ /r/job{HASH}.job", "job" + "0e7ab3c1" * 4],
]  # fmt: skip


def test_the_runs_of_one_program_are_one_family_and_no_other_is_in_it():
    jobs = [job.partition(" $ ") for family in FAMILIES for job in family]
    rows = [
        f"{number}|ada|COMPLETED|2024-01-01T00:00:00|2024-01-01T00:01:00|{name}|{options and 'sbatch ' + options}\n"
        for number, (name, _, options) in enumerate(jobs, 1)
    ]
    runs = iter(read("JobID|User|State|Start|End|JobName|SubmitLine\n" + "".join(rows)).runs)
    found = {family[0]: {next(runs).family for _ in family} for family in FAMILIES}
    assert [name for name, families in found.items() if len(families) > 1] == []
    assert [pair for pair in combinations(found, 2) if found[pair[0]] == found[pair[1]]] == []


@pytest.mark.parametrize(
    ("form", "letters", "length"),
    [
        ("job{}", "0123456789abcdef", 32),
        ("tmp{}", string.ascii_lowercase + string.digits, 8),
        ("a-{}", "0123456789abcdef", 7),
    ],
)
def test_a_thousand_random_names_are_one_family(form, letters, length):
    draw = random.Random(0)
    assert len({family_of("ada", form.format("".join(draw.choices(letters, k=length)))) for _ in range(1000)}) == 1


def test_users_share_a_program_but_not_a_family_nor_a_name_that_says_nothing():
    ada, bo = identify("ada", "align_1"), identify("bo", "wrap", wrap="align -x")
    assert ada.family != bo.family
    assert ada.program == bo.program != NO_KEY
    assert identify("ada", "job.sh", script_path="/a/job.sh").program == NO_KEY


WORDS = st.sampled_from([*"a ./b c.py sort -x 2 ; | && \n \" ' srun python cd X=1 é >".split(" ")])


@given(st.lists(WORDS, max_size=10).map(" ".join))
def test_a_command_reads_the_same_from_accounting_and_from_its_own_programs(start):
    command = f"{start}; work.sh"
    programs = programs_in(command)
    assert programs_in(command.replace('"', "`") + " --mem 4G -J a.py") == programs
    assert programs_in(";".join(programs)) == programs


def test_the_keys_of_plain_names_are_those_of_the_first_release():
    def keys(name, time_limit_s):
        return keys_of(
            Request(
                user="ada",
                name=name,
                family=family_of("ada", name),
                nodes=2,
                cpus=4,
                asked_mib=8192,
                time_limit_s=time_limit_s,
            )
        )[:6]

    assert keys("align_17", 7200) == (
        *(1925101784533695143, 1627352715095133727, 7408920260005416111),
        *(1839150239279713252, 75087034135102834, 7341827277029588460),
    )
    assert keys('say "日本"??_(x)', None)[2:] == (
        *(4576842958322502503, 7587394552761967056),
        *(6463448924704800728, 5510352679287263248),
    )


def test_only_size_hints_are_kept_from_a_comment():
    assert size_hints_in("key=hunter2 size.n=1e6,size.atoms=40.5 size.x=$(id)") == "n=1e6,atoms=40.5"
