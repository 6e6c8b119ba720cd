from tests.support.frequencies import COMPUTES, TOP_MHZ, WAITS, at_top, generated_runs


def test_choose_gives_each_family_a_frequency_and_says_where_it_was_unsure(site):
    site.write("train.csv", generated_runs().to_csv(index=False))
    site.write("new.csv", at_top(waits=WAITS, computes=COMPUTES).to_csv(index=False))
    waits, computes = site.json("energy", "choose", "--train", "train.csv", "new.csv")
    assert computes == {"family": "computes", "frequency_mhz": TOP_MHZ, "expected_saving": 0, "expected_slowdown": 0}
    assert waits["frequency_mhz"] == 1600
    assert waits["expected_saving"] > 0.4 > 0.05 > waits["expected_slowdown"] > 0
    unsure = site.run("energy", "choose", "new.csv")
    assert unsure.stdout.count(str(TOP_MHZ)) == 2
    assert "chose the top frequency for 2 of 2 families, because learning needs" in unsure.stderr
