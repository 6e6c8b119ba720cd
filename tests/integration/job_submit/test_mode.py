import pytest

REST = '[energy]\nmode = "off"\n[[rule]]\nmatch = { user = "ada" }\nmode = "shadow"\n'


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('mode = "shadow"  # for now\n', 'mode = "enforce"  # for now\n'),
        ('\ufeffMode = "off"\r\n', 'Mode = "enforce"\r\n'),
        ("notice = false\n", 'notice = false\nmode = "enforce"\n'),
    ],
)
def test_mode_changes_that_key_alone(site, before, after):
    site.config_path.write_bytes((before + REST).encode())
    assert "Rule 1 keeps its jobs in shadow mode." in site.run("mode", "enforce").stdout
    assert site.config_path.read_bytes().decode().replace("\n\n", "\n") == after + REST
