import json
import re

import pytest

from feature_store.errors import SlurmfitError
from feature_store.units import format_time
from tests.support.exports import SACCT, read

CASES = sorted(path for path in (SACCT / "cases").iterdir() if not path.name.endswith(".expected.json"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_each_kind_of_export_gives_the_right_values(path):
    expected = json.loads(path.with_suffix(".expected.json").read_text())
    if isinstance(expected, dict):
        with pytest.raises(SlurmfitError, match=re.escape(expected["refuse"])):
            read(path.read_bytes())
        return
    runs = list(dict.fromkeys(read(path.read_bytes()).runs))
    assert len(runs) == len(expected)
    for run, values in zip(runs, expected, strict=True):
        for key, value in values.items():
            found = format_time(run.submit_time) if key == "submit_time" else getattr(run, key)
            assert found == (pytest.approx(value, rel=0.01) if key == "peak_memory_mib" and value else value), key
