import pytest

from feature_store.errors import SlurmfitError
from job_submit.cli.setup.slurm_file import SlurmFile


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        ("#Prolog=/a\nTaskProlog=/b", None, "/c", "#Prolog=/a\nTaskProlog=/b\nProlog=/c\n"),
        ('prolog = "/a b" # ours\r\nX=1\r\n', "/a b", "/c", "prolog = /c # ours\r\nX=1\r\n"),
        ("X=1 Prolog=/a Y=2\n", "/a", "", "X=1  Y=2\n"),
        ("Prolog=/a\nProlog=/b\n# caf\udce9\n", "/b", "", "Prolog=/a\n# caf\udce9\n"),
        ("Prolog=\n", "", "/c", "Prolog=/c\n"),
    ],
)
def test_one_setting_changes_and_every_other_byte_stays(tmp_path, before, old, new, after):
    (path := tmp_path / "slurm.conf").write_bytes(before.encode(errors="surrogateescape"))
    file = SlurmFile(path, "lab")
    assert file.values("Prolog")[-1:] == ([] if old is None else [old])
    file.replace("Prolog", old, new)
    assert [each.content for each in file.writes()] == [after.encode(errors="surrogateescape")]


def test_an_included_file_is_read_and_a_continued_setting_refused(tmp_path):
    (tmp_path / "slurm.conf").write_text("Include %c.conf\n")
    (tmp_path / "lab.conf").write_text("include slurm.conf\nJobSubmitPlugins=a,\\\n  b\n")
    with pytest.raises(SlurmfitError, match=r"several lines in .*lab\.conf"):
        SlurmFile(tmp_path / "slurm.conf", "lab").values("JobSubmitPlugins")
