"""Changes single settings in one of Slurm's files, or in a file that it includes."""

import os
import re
from pathlib import Path

from feature_store.errors import SlurmfitError
from job_submit.hook.writes import Write

_INCLUDE = re.compile(r"^[ \t]*include[ \t]+(\S+)", re.IGNORECASE | re.MULTILINE)


class SlurmFile:
    def __init__(self, path: Path, cluster: str) -> None:
        self._path, self._texts, unread = path, dict[Path, str](), [path]
        while unread:
            if (each := unread.pop(0)) not in self._texts and each.exists():
                self._texts[each] = os.fsdecode(each.read_bytes())
                unread += [path.parent / name.replace("%c", cluster) for name in _INCLUDE.findall(self._texts[each])]

    def _places(self, key: str) -> list[tuple[Path, re.Match[str]]]:
        pattern = rf'(?im)^(?P<start>(?:[^#\n]*[ \t])?)(?P<key>{key}[ \t]*=[ \t]*)(?P<value>"[^"\n]*"|[^\s#]*).*\n?'
        places = [(path, match) for path, text in self._texts.items() for match in re.finditer(pattern, text)]
        if continued := [path for path, match in places if match["value"].endswith("\\")]:
            raise SlurmfitError(f"{key} goes on over several lines in {continued[0]}. Put it on one.")
        return places

    def values(self, key: str) -> list[str]:
        return [match["value"].strip('"') for _, match in self._places(key)]

    def replace(self, key: str, old: str | None, new: str) -> None:
        """With no old value the setting is added, and with an empty new one it is taken out."""
        if old is None:
            self._texts[self._path] = with_line(self._texts[self._path], f"{key}={new}")
        for path, match in reversed([place for place in self._places(key) if place[1]["value"].strip('"') == old]):
            text = self._texts[path]
            line = match["start"] + (match["key"] + new if new else "") + text[match.end("value") : match.end()]
            self._texts[path] = text[: match.start()] + (line if line.strip() else "") + text[match.end() :]

    def writes(self) -> list[Write]:
        return [Write(path, os.fsencode(text)) for path, text in self._texts.items()]


def with_line(text: str, line: str) -> str:
    return text + "\n" * (text[-1:] not in ("", "\n")) + line + "\n"
