"""What housekeeping must know of a run's checkpoints. It needs no trainer, so it checks no checksum."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stoker.record.store import RunFolder

_KNOWN_FORMAT = 3


class Base(msgspec.Struct):
    name: str
    step: int | None = None


class Header(msgspec.Struct):
    """A part of `checkpoint.json`."""

    format: int = 1
    eval_loss: float | None = None
    base: Base | None = None
    safe_step: int | None = None
    weights_only: bool = False
    config: dict[str, Any] = {}


class Saved(NamedTuple):
    path: Path
    step: int
    header: Header | None  # None if it is damaged, or of a later release


def _header(folder: Path) -> Header | None:
    try:
        header = msgspec.json.decode((folder / "checkpoint.json").read_bytes(), type=Header)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return header if header.format <= _KNOWN_FORMAT else None


def checkpoints_of(run: RunFolder) -> list[Saved]:
    """Newest first."""
    paths = [path for path in run.checkpoints.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name)]
    found = [Saved(path, int(path.name.removeprefix("step-")), _header(path)) for path in paths]
    return sorted(found, key=lambda saved: -saved.step)


def best_of(checkpoints: list[Saved]) -> int | None:
    losses = [
        (one.header.eval_loss, one.step) for one in checkpoints if one.header and one.header.eval_loss is not None
    ]
    return min(losses)[1] if losses else None
