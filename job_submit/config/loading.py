"""Reads and checks the configuration file."""

import difflib
import hashlib
import json
import os
import re
import tomllib
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from feature_store.errors import SlurmfitError
from feature_store.units import DAY, MINUTE, format_mib, format_seconds, parse_mib, parse_seconds
from job_submit.config.rules import Rule, RuleSet
from job_submit.config.settings import (
    SITE_WIDE_KEYS,
    JobSettings,
    Match,
    Mib,
    Retention,
    SampleSeconds,
    Seconds,
    Settings,
)
from job_submit.state.directory import StateDir
from trainer.advice.complexity import parse_complexity

DEFAULT_PATH = Path("/etc/slurmfit/slurmfit.toml")
MAX_FILE_BYTES = 2**20
MAX_SOCKET_PATH_BYTES = 107
T = TypeVar("T", bound=msgspec.Struct)


class _RuleTable(Settings, frozen=True):
    match: Match = Match()


class _File(Settings, frozen=True):
    rule: list[_RuleTable] | None = None


_FILE_INFO = inspect.type_info(_File)
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# "400 days", or sbatch's "400-0" and "400-12:00:00". Its other forms pass for years and months, or for hours.
_RETENTION = re.compile(r"(\d{1,5})(?:\s*D(?:AYS?)?|-0{1,2}(?::00)?|-(\d{1,2}:\d\d:\d\d))")


class ConfigError(SlurmfitError):
    pass


@dataclass(frozen=True)
class Config:
    path: Path | None
    values: dict[str, Any]
    settings: Settings
    rule_set: RuleSet
    # Everything that bears on decisions, defaults included, as JSON. Never the database address.
    policy_text: str

    @property
    def policy_version(self) -> str:
        return hashlib.sha256(self.policy_text.encode()).hexdigest()[:10]

    @property
    def names_advice_host(self) -> bool:
        """Only then has the site opened the advice service to other hosts, or told an agent where it is."""
        return "host" in self.values.get("advice", {})

    @property
    def database_url(self) -> str:
        return self.settings.database or f"sqlite:///{self.state.sqlite}"

    @property
    def state(self) -> StateDir:
        return StateDir(Path(self.settings.state_dir))


def load_config(path: Path | None) -> Config:
    if path is None and not DEFAULT_PATH.exists():
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "slurmfit"
        return parse_config({"state_dir": str(home), "socket": str(home / "hook.sock")})
    path = (path or DEFAULT_PATH).absolute()
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ConfigError("it is larger than 1 MiB, the limit. Check that it is the right file.")
        return parse_config(tomllib.loads(content.decode("utf-8-sig")), path)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. Check --config and the file's permissions.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}. {_toml_fix(content, error)}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _toml_fix(content: bytes, error: Exception) -> str:
    """Text that was pasted from a page can hold characters that no editor shows."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    found = content.decode("utf-8-sig").split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if found.isprintable() or found in "\t\r":
        return 'Put text in straight quotes, as in mode = "shadow".'
    name = unicodedata.name(found, "control character").lower()
    return f"It has an invisible character there, U+{ord(found):04X} ({name}). Delete it, or type a plain space."


def parse_config(values: dict[str, Any], path: Path | None = None) -> Config:
    original = _respelled(values, _FILE_INFO)
    values = dict(original)
    listed = values.pop("rule", [])
    if not isinstance(listed, list) or not all(isinstance(rule, dict) for rule in listed):
        raise ConfigError("`rule` must be a list of tables. Start each rule with [[rule]].")
    settings = _located(_job_checked(_convert(values, Settings)), path)
    if not 1 <= settings.guardian.interval <= MINUTE:
        raise ConfigError('guardian.interval must be from 1 s to a minute. Write it like "00:00:10".')
    if not 1 <= settings.agent.interval <= 10 * MINUTE:
        raise ConfigError('agent.interval must be from 1 s to ten minutes. Write it like "00:00:10".')
    rules = [_rule(number, rule) for number, rule in enumerate(listed, start=1)]
    base = {key: value for key, value in values.items() if key in JobSettings.__struct_fields__}
    written = as_written(settings)
    policy = {key: written[key] for key in (*JobSettings.__struct_fields__, "guardian")}
    policy |= {"ingest": {"stale_after": written["ingest"]["stale_after"]}, "rule": listed}
    if settings.trial.period:
        policy["trial"] = written["trial"]
    rule_set = RuleSet(base, rules, lambda overlaid: _convert(overlaid, JobSettings))
    return Config(path, original, settings, rule_set, json.dumps(policy, indent=1))


def _respelled(value: Any, info: Any) -> Any:
    """Mends case, stray spaces and needless quotes, so that one meaning has one policy version."""
    if isinstance(info, inspect.Metadata):
        return _respelled(value, info.type)
    if isinstance(info, inspect.UnionType):
        return _respelled(value, info.types[0])
    if isinstance(info, inspect.ListType) and isinstance(value, list):
        return [_respelled(item, info.item_type) for item in value]
    if isinstance(info, inspect.StructType) and isinstance(value, dict):
        fields, mended = {field.encode_name: field.type for field in info.fields}, {}
        for key, item in value.items():
            name = key.lower().replace("-", "_")
            # A key that is given twice keeps its odd spelling, and is refused as unknown.
            name = name if name in fields and name not in value and name not in mended else key
            mended[name] = _respelled(item, fields.get(name))
        return mended
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if isinstance(info, inspect.LiteralType) and word in info.values:
        return word
    if isinstance(info, inspect.BoolType):
        return _TRUTH.get(word, value)
    if isinstance(info, inspect.IntType | inspect.FloatType):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(word, type=int if isinstance(info, inspect.IntType) else int | float)
    return word.upper() if isinstance(info, inspect.CustomType) and word[:1].isdigit() else value


def as_written(value: Any) -> Any:
    """Settings as the plain values that a file would hold."""
    if isinstance(value, msgspec.Struct):
        return {field.encode_name: as_written(getattr(value, field.name)) for field in msgspec.structs.fields(value)}
    if isinstance(value, Mib):
        return format_mib(value)
    if isinstance(value, Retention) and not value % DAY:
        return f"{value // DAY} days"
    return format_seconds(value) if isinstance(value, Seconds) else value


def _located(settings: Settings, path: Path | None) -> Settings:
    """Make paths absolute, since slurmctld and the daemons run in other directories."""
    base = path.parent if path else Path.cwd()
    state_dir, socket = (str(base / Path(text).expanduser()) for text in (settings.state_dir, settings.socket))
    if path and len(os.fsencode(socket)) > MAX_SOCKET_PATH_BYTES:
        raise ConfigError(f"socket = {socket!r} is over {MAX_SOCKET_PATH_BYTES} bytes, the system's limit. Shorten it.")
    return msgspec.structs.replace(settings, state_dir=state_dir, socket=socket)


def _rule(number: int, values: dict[str, Any]) -> Rule:
    overrides = {key: value for key, value in values.items() if key != "match"}
    try:
        if "match" not in values:
            raise ConfigError('it has no `match`. Add one, such as match = { partition = "debug" }.')
        if site_wide := set(overrides) & set(Settings.__struct_fields__) - set(JobSettings.__struct_fields__):
            raise ConfigError(f"`{min(site_wide)}` is for the whole site. Move it above the first [[rule]].")
        _job_checked(_convert(overrides, JobSettings))
        for section, keys in SITE_WIDE_KEYS.items():
            if found := set(keys) & set(overrides.get(section, ())):
                raise ConfigError(f"`{section}.{min(found)}` is for the whole site. Move it to [{section}].")
        return Rule(_convert(values["match"], Match, "match."), overrides)
    except ConfigError as error:
        raise ConfigError(f"rule {number}: {error}") from None


J = TypeVar("J", bound=JobSettings)


def _job_checked(settings: J) -> J:
    for key in ("complexity", "memory_complexity"):
        if (text := getattr(settings, key)) is not None:
            try:
                parse_complexity(text)
            except ValueError as error:
                raise ConfigError(f"{key} = {text!r}: {error}") from None
    return settings


def _retention(value: Any) -> Retention:
    match = _RETENTION.fullmatch(str(value))
    if not match or not int(match[1]):
        days = value if re.fullmatch(r"[1-9]\d{0,4}", str(value)) else 400
        raise ValueError(f'this deletes data, so it needs one or more days and their unit. Write it like "{days} days"')
    return Retention(int(match[1]) * DAY + parse_seconds(match[2] or "0"))


def _decode(kind: type[int], value: Any) -> Any:
    if kind is Retention:
        return _retention(value)
    # Like sbatch, take a bare number for MiB or minutes.
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("write it in quotes, like " + ('"256M"' if kind is Mib else '"00:05:00"'))
    if kind is Mib:
        return Mib(round(parse_mib(str(value))))
    return kind(value if kind is SampleSeconds and str(value).isdecimal() else parse_seconds(str(value)))


def _convert(values: Any, kind: type[T], prefix: str = "") -> T:
    try:
        return msgspec.convert(values, kind, dec_hook=_decode)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at `$.")
        keys = [key for key in re.sub(r"\[.*|`", "", location).split(".") if key]
        raise ConfigError(_explained(problem, keys, values, kind, prefix)) from None


def _explained(problem: str, keys: list[str], value: Any, kind: Any, prefix: str) -> str:
    info: Any = inspect.type_info(kind)
    description = ""
    for key in keys:
        value = value[key]
        info = next(field.type for field in info.fields if field.encode_name == key)
        if isinstance(info, inspect.Metadata):
            description, info = (info.extra_json_schema or {}).get("description", ""), info.type
    if unknown := re.match(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        known = [field.encode_name for field in info.fields]
        close = difflib.get_close_matches(unknown[1].lower(), known, 1)
        fix = f"Did you mean `{close[0]}`?" if close else f"The keys here are {', '.join(known)}."
        return f"unknown key `{prefix}{'.'.join([*keys, unknown[1]])}`. {fix}"
    problem = problem.replace("`object`", "a table").replace("`str`", "text").replace("`bool`", "true or false")
    shown = json.dumps(value, default=str, ensure_ascii=False)[:80]
    return f"{(prefix + '.'.join(keys)).rstrip('.')} = {shown}: {problem}. {description}".strip()
