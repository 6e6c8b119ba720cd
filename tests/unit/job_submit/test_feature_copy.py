from feature_store.features.summaries import NO_SUMMARY
from job_submit.server.feature_copy import FeatureCopy


def test_summaries_are_added_replaced_and_dropped(tmp_path):
    copy = FeatureCopy(tmp_path / "features")
    assert copy.summaries([1]) == NO_SUMMARY
    copy.write([(1, b"a"), (2**63 - 1, b"b")], afresh=True)
    copy.write([(1, b"c"), (3, b"d")], afresh=False)
    assert (copy.summaries([1, 2**63 - 1, 3]), len(copy)) == (b"cbd", 3)
    copy.write([(3, b"e")], afresh=True)
    assert copy.summaries([1, 3]) == NO_SUMMARY + b"e"


def test_the_old_summaries_answer_until_a_rewrite_is_complete(tmp_path):
    copy, seen = FeatureCopy(tmp_path / "features"), []
    copy.write([(1, b"old")], afresh=True)

    def rewritten():
        yield 1, b"new"
        seen.append(copy.summaries([1]))

    copy.write(rewritten(), afresh=True)
    assert (seen, copy.summaries([1])) == ([b"old"], b"new")


def test_a_damaged_copy_is_replaced(tmp_path):
    (tmp_path / "features").write_bytes(b"damaged" * 5000)
    assert len(FeatureCopy(tmp_path / "features")) == 0
