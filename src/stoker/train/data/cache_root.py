"""Where the trainer keeps what it can make again."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stoker.common.errors import UserError

Opened = TypeVar("Opened")


def cache_root(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "stoker"
    return Path(os.environ.get("STOKER_CACHE") or default).expanduser() / kind


def stamps_of(files: Iterable[Any]) -> list[tuple[object, ...]]:
    """What changes when a data file does."""
    stats = [(os.fsencode(file.path), file.from_folder, file.path.stat()) for file in files]
    return [(*names, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for *names, stat in stats]


def cached(kind: str, recipe: object, opened: Callable[[Path], Opened | None], write: Callable[[Path], None]) -> Opened:
    """The folder for a recipe, which is written first unless it opens."""
    folder = cache_root(kind) / hashlib.sha256(msgspec.json.encode(recipe)).hexdigest()[:24]
    if found := opened(folder):
        return found
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
            (draft := Path(scratch, kind)).mkdir()
            write(draft)
            if not opened(folder):  # another job may have built the same cache meanwhile
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
    except OSError as error:
        if error.filename and not str(error.filename).startswith(str(folder.parent.parent)):
            raise UserError(f"Cannot open {error.filename}: {error.strerror}.") from error
        if not opened(folder):
            raise UserError(f"Cannot write {kind} to {folder.parent}: {error.strerror}. Set STOKER_CACHE.") from error
    found = opened(folder)
    assert found is not None
    return found
