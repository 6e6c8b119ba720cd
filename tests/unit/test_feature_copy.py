import os
import struct
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feature_store.features import NO_SUMMARY
from job_submit.server.feature_copy import FeatureCopy, Table, append_to_copy, write_copy
from tests.support.waiting import until


def summary(number):
    return number.to_bytes(4) * (len(NO_SUMMARY) // 4)


def record(key, number):
    return struct.pack("<q", key) + summary(number)


def catch_up(copy):
    copy.look_for_rewrite()
    while copy.follow():
        pass
    return copy


@pytest.fixture
def path(tmp_path):
    return tmp_path / "features"


# Few distinct keys in few slots, so that they collide, wrap around and overflow.
@given(st.integers(1, 12), st.lists(st.integers(0, 40) | st.just(2**63 - 1), max_size=40))
def test_a_table_acts_as_a_dictionary_that_takes_no_new_key_once_full(capacity, keys):
    table, expected = Table(capacity), {}
    for number, key in enumerate(keys):
        table.put(record(key, number))
        if key in expected or len(expected) < capacity:
            expected[key] = summary(number)
    assert table.count == len(expected)
    for key in [*keys, 41]:
        assert table.summaries((key, 42)) == expected.get(key, NO_SUMMARY) + NO_SUMMARY


def test_with_no_file_nothing_is_known(path):
    assert catch_up(FeatureCopy(path)).summaries((0, 1)) == NO_SUMMARY * 2


def test_appended_summaries_replace_and_add_once_they_are_whole(path):
    write_copy(path, [(1, summary(1)), (2, summary(2))])
    copy = catch_up(FeatureCopy(path))
    append_to_copy(path, [(2, summary(20))])
    with path.open("ab", buffering=0) as file:
        file.write(record(3, 30)[:100])
        assert catch_up(copy).summaries((1, 2, 3)) == summary(1) + summary(20) + NO_SUMMARY
        file.write(record(3, 30)[100:])
    assert (catch_up(copy).summaries((3,)), len(copy)) == (summary(30), 3)


def test_the_old_features_answer_until_a_rewritten_file_has_loaded(path):
    write_copy(path, ((key, summary(1)) for key in range(2000)))
    copy = catch_up(FeatureCopy(path))
    # The second rewrite arrives while the first is loading.
    for number in (2, 3):
        write_copy(path, ((key, summary(number)) for key in range(1000)))
        copy.look_for_rewrite()
        copy.follow()
    seen = {copy.summaries((0, 999, 1999))}
    while copy.follow():
        seen.add(copy.summaries((0, 999, 1999)))
    assert seen == {summary(1) * 3, summary(3) * 2 + NO_SUMMARY}
    assert len(copy) == 1000


def test_a_replaced_file_gives_back_its_disk_space(path):
    def is_held(name):
        return name in map(os.path.realpath, Path("/proc/self/fd").iterdir())

    write_copy(path, [(1, summary(1))])
    copy = catch_up(FeatureCopy(path))
    write_copy(path, [(1, summary(2))])
    assert is_held(f"{path} (deleted)")
    catch_up(copy)
    until(lambda: not is_held(f"{path} (deleted)"))
