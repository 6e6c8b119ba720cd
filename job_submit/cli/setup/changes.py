"""Shows changes, asks, and makes them."""

import difflib
import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import click

from feature_store.errors import SlurmfitError
from job_submit.hook.writes import Write
from job_submit.reports.output import print_json, printable, say, warn


class Command(NamedTuple):
    words: tuple[str, ...]
    # What follows if it fails, where that need not stop the rest.
    otherwise: str = ""

    def apply(self) -> None:
        say(f"$ {shlex.join(self.words)}")
        if subprocess.run(self.words, cwd="/", check=False).returncode:
            if not self.otherwise:
                raise SlurmfitError(f"`{shlex.join(self.words)}` failed. Mend the cause above, and run this again.")
            warn(self.otherwise)


Change = Write | Command
Stage = Callable[[], Iterable[Change]]


def succeeds(*words: str) -> bool:
    return not subprocess.run(words, cwd="/", capture_output=True, check=False).returncode


def needed(changes: Iterable[Change]) -> list[Change]:
    return [each for each in changes if isinstance(each, Command) or each.content != each.before]


def carry_out(*stages: Stage, dry_run: bool, as_json: bool, yes: bool) -> None:
    if os.geteuid():
        raise SlurmfitError("this reads and changes the whole site. Run it as root, on the controller.")
    if as_json and not dry_run:
        raise click.UsageError("--json goes with --dry-run.")
    plans = [needed(stage()) for stage in stages]
    if as_json:
        for change in (change for plan in plans for change in plan):
            print_json(_as_json(change))
        return
    _agree([change for plan in plans for change in plan], ask=not (yes or dry_run))
    for stage, agreed in zip(stages, plans, strict=True) if not dry_run else ():
        # The question, or an earlier stage, may have taken hours.
        if (changes := needed(stage())) != agreed:
            say("The site has changed meanwhile. These are the next steps now:")
            _agree(changes, ask=not yes)
        for change in changes:
            if backup := change.apply():
                say(f"kept {backup}")


def _agree(changes: list[Change], ask: bool) -> None:
    for change in changes:
        for line in _shown(change):
            click.echo("\t".join(map(printable, line.split("\t"))))
    if not changes:
        say("Nothing needs to change.")
    elif ask:
        click.confirm("Make these changes?", abort=True)


def _shown(change: Change) -> Iterator[str]:
    if isinstance(change, Command):
        yield f"$ {shlex.join(change.words)}"
    elif change.content is None or change.generated:
        yield f"{'remove' if change.content is None else 'write'} {change.path}"
    else:
        before, after = (os.fsdecode(each or b"").splitlines() for each in (change.before, change.content))
        yield from difflib.unified_diff(before, after, str(change.path), str(change.path), lineterm="")


def _as_json(change: Change) -> dict[str, object]:
    if isinstance(change, Command):
        return {"command": change.words}
    mode = change.mode if change.generated or not change.path.exists() else change.path.stat().st_mode & 0o7777
    content = None if change.content is None else os.fsdecode(change.content)
    return {"path": str(change.path), "content": content, "mode": f"{mode:04o}"}
