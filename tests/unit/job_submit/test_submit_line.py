import pytest

from feature_store.slurm.submit_line import SubmitFacts, submit_facts


@pytest.mark.parametrize(
    ("line", "lead_s", "deadline"),
    [
        ("", None, False),
        ("sbatch --dependency=afterok:4 --sockets-per-node 1 run--signal=1 --size 4 --dealer=x", None, False),
        ("sbatch --signal=B:USR1@600 run.sh", 600, False),
        ("sbatch --signal RB:10@0 run.sh", 0, False),
        ("/usr/bin/sbatch --si USR1 --mail-user ada@9.example run.sh", 60, False),
        ("sbatch --sig=TERM@30 --signal=SIGUSR2@0000900 --dea 18:00 run.sh", 900, True),
        ("sbatch --comment=a\nb --deadline=now+1hour run.sh", None, True),
    ],
)
def test_the_facts_of_a_submit_line(line, lead_s, deadline):
    assert submit_facts(line) == SubmitFacts(signal_lead_s=lead_s, has_deadline=deadline)
