"""A change to one file, which can be shown before it is made."""

import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple


class Write(NamedTuple):
    path: Path
    # None removes the file.
    content: bytes | None
    # Of a new file. An existing one keeps its owner, and its mode unless it is generated.
    mode: int = 0o644
    # It is all slurmfit's, so it needs neither a diff nor a backup.
    generated: bool = False

    @property
    def before(self) -> bytes | None:
        return self.path.read_bytes() if self.path.exists() else None

    def apply(self) -> Path | None:
        """Returns the backup, if any."""
        path, backup = self.path.resolve(), None
        # slurmctld may read the file at any moment, and newer Slurm dies on one that does not load.
        draft = path.with_name(f".{path.name}.new")
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.before and not self.generated:
            backup = path.with_name(f"{path.name}.{time.time():.3f}.bak")
            _copy(path, backup)
        if self.content is None:
            self.path.unlink()
            return backup
        if path.exists():
            _copy(path, draft)
        draft.write_bytes(self.content)
        if self.generated or not path.exists():
            draft.chmod(self.mode)
        draft.replace(path)
        return backup


def _copy(path: Path, copy: Path) -> None:
    shutil.copy2(path, copy)
    os.chown(copy, path.stat().st_uid, path.stat().st_gid)
