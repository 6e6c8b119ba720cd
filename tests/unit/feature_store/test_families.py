"""Stores and markers hold these keys, so no release may change them."""

import re
from hashlib import blake2b

from hypothesis import given
from hypothesis import strategies as st

from feature_store.features.families import family_of, keys_of, size_hints_in
from feature_store.records import Submission

RUN_ID = "0f8e4c1a-12ab-4cde-9f00-0123456789ab"
PARTS = st.sampled_from([*"ag7(?'\\-_. \n\tAé日٣\udc80", "abcdef", "01234567", RUN_ID, "x" * 130])


def test_families_ignore_counters_tags_and_what_accounting_mangles():
    assert family_of("a", "align") == family_of("a", "align_17") == family_of("a", "align-3_(sample B)")
    assert family_of("a", 'say "日本"') == family_of("a", "say `??`")
    assert family_of("a", "align") not in (family_of("b", "align"), family_of("a", "sort"))
    assert family_of("a", RUN_ID, "rule_map_wildcards_A") == family_of(
        "a", RUN_ID.replace("0", "1"), "rule_map_wildcards_B"
    )
    assert family_of("a", RUN_ID, "rule_map") != family_of("a", RUN_ID, "rule_sort")


@given(st.lists(PARTS, max_size=12).map("".join))
def test_the_short_cuts_give_the_family_that_plain_expressions_do(name):
    plain = re.sub(r"""(?:[^ -~]|["'`?\\])+""", "?", name)[:200]
    tags = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![a-z])[0-9a-f]{8,}(?![a-z])|\d+|\(.*"
    stem = re.sub(r"[-_. ]+", "_", re.sub(tags, "", plain)).strip("_")
    assert family_of("ada", name) == int.from_bytes(blake2b(f"ada\0{stem}".encode(), digest_size=8).digest()) >> 1


def test_the_keys_are_those_of_the_first_release():
    def keys(name, time_limit_s):
        return keys_of(Submission("ada", name, family_of("ada", name), 2, 4, 8192, time_limit_s))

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
