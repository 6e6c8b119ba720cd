"""The plugin's parser, under the address and undefined-behaviour sanitizers, against the Python one."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from feature_store.marker import find_marker
from job_submit.node.install import SOURCES
from tests.support.cluster import HERE
from tests.support.loans import TOKEN
from tests.support.waiting import needs

NUMBERS = st.sampled_from(["400", "8192", "1", "0", "07", "", *("9" * digits for digits in (7, 8, 10, 11, 25))])
FORMS = st.sampled_from(["n", "c", "n", "c", "", "x"])
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=4)


def joined(*pieces):
    return st.tuples(*(st.just(piece) if isinstance(piece, str) else piece for piece in pieces)).map("".join)


PARTS = [
    joined(":m", NUMBERS, FORMS, "-", NUMBERS),
    joined(":t", NUMBERS, "-", NUMBERS),
    joined(":p", NUMBERS, "-", NUMBERS),
    joined(":l", NUMBERS, FORMS),
    st.just(":lent"),
    st.just(":over"),
    joined(":f1600-120-", NUMBERS),
    st.just(":later"),
]
MARKERS = joined(TOKEN, *(part | st.just("") for part in PARTS))


@st.composite
def damaged(draw):
    text = draw(MARKERS)
    start = draw(st.integers(0, len(text)))
    return text[:start] + draw(TEXT | st.sampled_from("8:gF")) + text[start + draw(st.sampled_from([0, 1, 2, 99])) :]


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    needs("cc")
    program = tmp_path_factory.mktemp("marker") / "print_marker"
    flags = "-Wall -Wextra -Wconversion -Werror -fsanitize=address,undefined -fno-sanitize-recover=all".split()
    sources = [HERE / "print_marker.c", SOURCES / "marker.c"]
    subprocess.run(["cc", *flags, "-I", SOURCES, "-o", program, *sources], check=True)
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:

        def parsed(text):
            process.stdin.write(text.encode() + b"\0")
            line = process.stdout.readline()
            assert line, "a sanitizer stopped the parser"
            return [int(word) for word in line.split()]

        yield parsed
    assert process.returncode == 0


@settings(max_examples=1000)
@given(joined(TEXT | damaged(), MARKERS | damaged(), TEXT | MARKERS))
def test_both_parsers_find_the_same_loan_and_the_same_place_for_over(parse, text):
    marker, found = find_marker(text), parse(text)
    assert bool(found) == bool(marker)
    if marker:
        *fields, over_at = found
        change = marker.memory_mib
        memory = [change.requested, change.applied] if change else [0, 0]
        assert fields[:2] + fields[3:] == [*memory, marker.lent, marker.over]
        # The form of a late size is the same as the loan's in any marker that slurmfit writes.
        assert fields[2] == marker.per_cpu or marker.late_mib
        changed = text.encode()[:over_at] + b":over" * (not marker.over) + text.encode()[over_at:]
        assert find_marker(changed.decode()) == replace(marker, over=True)


def test_a_loan_is_found_between_a_sites_words(parse):
    before = f"site {TOKEN}:m8192c-400:t120-5:p120-5:l8192c:lent"
    assert parse(f"{before}:later words") == [8192, 400, 1, 1, 0, len(before)]
