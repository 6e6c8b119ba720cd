import re
import tomllib
from pathlib import Path

import pytest
from msgspec.structs import replace

from feature_store.request import Request
from job_submit.cli.demo.history import generated_limits
from job_submit.config import text as config_text
from job_submit.config.lint import warnings
from job_submit.config.loading import ConfigError, load_config, parse_config
from job_submit.policy.reasons import reasons_reference

ROOT = Path(__file__).parents[3]
RULES = """
mode = "enforce"
[memory]
floor = "1G"
[[rule]]
match = { partition = "debug" }
mode = "off"
[[rule]]
match = { account = ["Chem", "bio"], name = "nf-*" }
memory = { cap = false }
[[rule]]
match = { user = "ada" }
mode = "shadow"
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "slurmfit.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path)

    return load


def test_every_matching_rule_applies_and_a_later_one_wins(load):
    rule_set, job = (
        load(RULES).rule_set,
        Request(cluster="north", partition="main", account="chem", qos="normal", user="bo", name="nf-x"),
    )
    settings, numbers = rule_set.resolve(job)
    assert (settings.mode, settings.memory.cap, settings.memory.floor, numbers) == ("enforce", False, 1024, (2,))
    assert rule_set.resolve(replace(job, partition="main,debug"))[0].mode == "off"
    assert rule_set.resolve(replace(job, partition="debug", user="ada"))[0].mode == "shadow"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('mdoe = "off"', "unknown key `mdoe`. Did you mean `mode`?"),
        ("[memory]\nflor = 1", "unknown key `memory.flor`. Did you mean `floor`?"),
        ('mode = "on"', "mode = \"on\": Invalid enum value 'on'. off, shadow"),
        ('[memory]\nfloor = "lots"', "memory.floor = \"lots\": 'lots' is not a size such as"),
        ("[memory]\nmax_killed = 5", "memory.max_killed = 5: Expected `float` <= 1"),
        ("[time]\nfloor = 00:05:00", "write it in quotes"),
        ('Mode = "off"\nmode = "enforce"', "unknown key `Mode`"),
        ("mode = shadow", "is not valid TOML"),
        ('mode\u00a0= "enforce"', "U+00A0 (no-break space)"),
        ('notice = true\r\n\u200bmode = "off"', "U+200B (zero width space)"),
        ('[[rule]]\nmode = "off"', "rule 1: it has no `match`"),
        ('[[rule]]\nmatch = { queue = "a" }', "rule 1: unknown key `match.queue`"),
        ('[[rule]]\nmatch = {}\nsocket = "/a"', "`socket` is for the whole site"),
        ("[[rule]]\nmatch = {}\nmemory.max_killed = 0.1", "`memory.max_killed` is for the whole site"),
        ('complexity = "__import__(os)()"', "write names with log"),
        ('mode = "off"'.encode("utf-16"), "Save it as UTF-8"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_an_error_is_one_line_with_the_key_the_value_and_the_fix(load, content, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as error:
        load(content)
    assert "\n" not in str(error.value)


def test_a_file_from_windows_reads_the_same(load):
    assert load("\ufeff" + RULES.replace("\n", "\r\n")).policy_version == load(RULES).policy_version


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ('"enforce"', '"ENFORCE"'),
        ('"off"', '" Off "'),
        ("mode =", "Mode ="),
        ("[memory]", "[Memory]"),
        ("[[rule]]", "[[Rule]]"),
        ("match = { user", "Match = { User"),
        ("false", '"False"'),
        ("false", '"no"'),
        ('"2G"', '"2g"'),
        ("burst = 5", 'burst = "5"'),
        ("max_cut = 0.5", 'max-cut = "0.5"'),
    ],
)
def test_other_spellings_give_the_same_policy(load, clean, typed):
    text = RULES + 'burst = 5\nmemory = { floor = "2G", max_cut = 0.5 }\n'
    assert clean in text
    assert load(text.replace(clean, typed)).policy_text == load(text).policy_text


def test_names_keep_their_case(load):
    config = load('cluster = "North"\n[[rule]]\nmatch = { name = "ON" }\nmode = "off"')
    assert (config.settings.cluster, config.rule_set.rules[0].patterns) == ("North", {"name": ["ON"]})


def test_the_policy_version_follows_the_policy_and_never_holds_the_database(load):
    assert load(RULES).policy_version != load(RULES.replace("1G", "2G")).policy_version
    with_password = load('database = "postgresql://a:hunter2@db/x"\n' + RULES)
    assert with_password.policy_text == load(RULES).policy_text
    shown = tomllib.loads("\n".join(config_text.policy_lines(with_password.policy_text)))
    assert parse_config(shown).policy_version == with_password.policy_version


def test_rules_that_can_never_match_are_pointed_out(load):
    rules = (
        '[[rule]]\nmatch = { partition = "mian" }\nmode = "off"\n[[rule]]\nmatch = { user = "a,b" }\nnotice = false\n'
    )
    found = list(warnings(load(rules + '[[rule]]\nmatch = {}\nmode = "off"'), generated_limits(0)))
    assert [re.match(r"rule \d (can never match|has no effect)", each)[0] for each in found] == [
        "rule 1 can never match",
        "rule 1 has no effect",
        "rule 2 can never match",
    ]


def test_the_sample_shows_the_real_defaults():
    uncommented = re.sub(r"(?m)^#(\w+ = )", r"\1", config_text.sample())
    assert parse_config(tomllib.loads(uncommented)).settings == parse_config({}).settings


def test_the_sample_says_what_every_key_means():
    assert "# None" not in config_text.sample()


def test_the_manual_is_up_to_date_and_its_examples_are_valid():
    assert (ROOT / "docs/configuration.md").read_text() == config_text.reference() + reasons_reference()
    for page in ("policy", "install", "advice"):
        for example in re.findall(r"```toml\n(?!\[project)(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL):
            parse_config(tomllib.loads(example))


def test_every_link_in_the_manual_leads_to_a_page_and_a_heading():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], page.name


@pytest.mark.parametrize("written", [5, "5", " 5", "0:05", "00:00:05"])
def test_the_agents_interval_is_in_seconds_however_it_is_written(written):
    assert parse_config({"agent": {"interval": written}}).settings.agent.interval == 5


@pytest.mark.parametrize("key", ["retention", "report_retention"])
@pytest.mark.parametrize(
    "written", [400, "400", " 400", 400.0, "400:00", "400:00:00", "1-6", "2025-01", "0-0", "0 days", "13 months", True]
)
def test_a_setting_that_deletes_data_takes_only_days_that_are_named(key, written):
    with pytest.raises(ConfigError, match=rf'ingest.{key} = .* deletes data.* Write it like "400 days"'):
        parse_config({"ingest": {key: written}})


@pytest.mark.parametrize("written", ["400 days", "400d", " 400 Days ", "400-0", "400-00:00", "400-00:00:00"])
def test_every_spelling_of_a_retention(written):
    assert parse_config({"ingest": {"retention": written}}).settings.ingest.retention == 400 * 86400
