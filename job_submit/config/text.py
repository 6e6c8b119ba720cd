"""The sample file, the reference and past policies, all written out from the one definition of the settings."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

import msgspec

from job_submit.config.loading import as_written
from job_submit.config.settings import SITE_WIDE_KEYS, JobSettings, Match, Settings

_RULE_SAMPLE = f"""
# A rule overrides settings for the jobs that it matches. Every matching rule applies, and a later one wins.
# It matches on {", ".join(Match.__struct_fields__)}: each a name, a pattern with * and ?, or a list.
# [[rule]]
# match = {{ partition = "debug" }}
# mode = "off"
"""


class Key(NamedTuple):
    section: str
    name: str
    default: Any
    description: str

    @property
    def in_rules(self) -> bool:
        of_jobs = (self.section or self.name) in JobSettings.__struct_fields__
        return of_jobs and self.name not in SITE_WIDE_KEYS.get(self.section, ())


def _keys(settings: msgspec.Struct, section: str = "") -> Iterator[Key]:
    for field in msgspec.structs.fields(settings):
        yield Key(section, field.encode_name, getattr(settings, field.name), get_args(field.type)[-1].description)


def _sections() -> Iterator[tuple[Key | None, list[Key]]]:
    keys = list(_keys(Settings()))
    yield None, [key for key in keys if not isinstance(key.default, msgspec.Struct)]
    yield from ((key, list(_keys(key.default, key.name))) for key in keys if isinstance(key.default, msgspec.Struct))


def toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml_value(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def sample() -> str:
    lines = ["# slurmfit's configuration. Every key is shown with its default. Check it with `slurmfit config check`."]
    for section, keys in _sections():
        if section:
            lines += ["", f"[{section.name}]", f"# {section.description}"]
        for key in keys:
            value = "" if key.default is None else " " + toml_value(as_written(key.default))
            lines += ["", f"# {key.description}", f"#{key.name} ={value}"]
    return "\n".join(lines) + "\n" + _RULE_SAMPLE


def reference() -> str:
    lines = [
        "# Configuration reference",
        "",
        "`slurmfit config reference` prints this page. [Policy by example](policy.md) shows the keys in use.",
        "",
        "The file is TOML: `--config FILE`, or else `/etc/slurmfit/slurmfit.toml` if it exists.",
        "An unknown key is an error.",
        "Sizes and durations are spelt as for sbatch (`4G`, `1-12:00:00`); a bare number is MiB or minutes.",
        'A retention deletes data, so it takes no bare number and must name its days: `"400 days"` or `"400-0"`.',
        "Relative paths start from the file's directory. A `[[rule]]` can override the keys marked so.",
    ]
    for section, keys in _sections():
        lines += ["", f"## [{section.name}]", "", section.description] if section else ["", "## Top level"]
        lines += ["", "| Key | Default | In rules | Meaning |", "| --- | --- | --- | --- |"]
        for key in keys:
            value = "unset" if key.default is None else f"`{toml_value(as_written(key.default))}`"
            lines.append(f"| `{key.name}` | {value} | {'yes' if key.in_rules else ''} | {key.description} |")
    return "\n".join(lines) + "\n"


def by_whole_key(values: dict[str, Any]) -> dict[str, Any]:
    """Sections' keys become such as `memory.cap`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {key: value}
    return flat


def policy_lines(policy_text: str) -> list[str]:
    """A stored policy as TOML, with whole keys on each line so that a difference reads by itself."""
    policy = json.loads(policy_text)
    rules = policy.pop("rule")
    lines = [f"{name} = {toml_value(value)}" for name, value in by_whole_key(policy).items() if value is not None]
    for rule in rules:
        lines += ["", "[[rule]]", *(f"{key} = {toml_value(value)}" for key, value in rule.items())]
    return lines
