"""Nothing is read from outside what was opened, wherever a name or a symlink points."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from stoker.common.errors import UserError


class OutsideError(UserError):
    pass


def resolved_within(path: Path, roots: Sequence[str]) -> Path:
    """The roots have no symlinks in them."""
    real = os.path.realpath(path)
    if not any(real == root or real.startswith(root.rstrip(os.sep) + os.sep) for root in roots):
        raise OutsideError(f"{path} is a link to a place outside what was opened. Name that place to `stoker ui` too.")
    return Path(real)


def open_within(path: Path, roots: Sequence[str]) -> BinaryIO:
    """A plain file. A link that is put in its way after the check is not followed, and a pipe is not waited for."""
    real = resolved_within(path, roots)
    descriptor = os.open(real.anchor, os.O_RDONLY)
    for depth, part in enumerate(real.parts[1:], 2):
        access = os.O_RDONLY if depth == len(real.parts) else getattr(os, "O_PATH", os.O_RDONLY)
        try:
            inner = os.open(part, access | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise UserError(f"{path} is not a plain file.")
    return os.fdopen(descriptor, "rb")


def require_plain_files(paths: Sequence[Path], roots: Sequence[str]) -> None:
    for path in paths:
        if not resolved_within(path, roots).is_file():
            raise UserError(f"{path} is not a plain file.")
