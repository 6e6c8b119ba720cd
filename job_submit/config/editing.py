"""Changes a few keys of the configuration file, and leaves its comments and layout as they are."""

from pathlib import Path
from typing import Any

import tomlkit

from job_submit.config.loading import Config, parse_config


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self.path, self._document = path, tomlkit.parse(path.read_bytes().decode("utf-8-sig"))

    def set(self, key: str, value: Any, section: str = "") -> None:
        """None takes the key out."""
        table = self._document.setdefault(_as_spelt(self._document, section), {}) if section else self._document
        if value is None:
            del table[_as_spelt(table, key)]
        else:
            table[_as_spelt(table, key)] = value

    def add_first_rule(self, rule: dict[str, Any]) -> None:
        """The admin's own rules come later, and so win."""
        self._document.setdefault(_as_spelt(self._document, "rule"), tomlkit.aot()).insert(0, rule)

    @property
    def content(self) -> bytes:
        return tomlkit.dumps(self._document).encode()

    @property
    def config(self) -> Config:
        return parse_config(tomlkit.parse(self.content).unwrap(), self.path)


def _as_spelt(table: Any, key: str) -> str:
    return str(next((each for each in table if each.lower() == key), key))
