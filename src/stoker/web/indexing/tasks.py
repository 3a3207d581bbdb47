"""What the server asks of a worker, and what comes back."""

from typing import Literal

import msgspec

from stoker.web.target import Target

Action = Literal["read", "diagnose"]


class Reader(msgspec.Struct, frozen=True):
    """What the user said about reading logs."""

    loss_key: str | None = None
    step_key: str | None = None
    pattern: str | None = None


class Task(msgspec.Struct):
    action: Action
    target: Target
    cache: bytes
    roots: list[bytes]
    reader: Reader


class Result(msgspec.Struct):
    row: bytes = b""  # a JSON object
    state: str = "unknown"
    stamp: int | None = None  # of the files, before they were read
    done: float = 1.0  # the share of the run that has been read
    diagnosed: bool = True
    shows_training: bool = True
    error: str | None = None
    seconds: float = 0.0
    lost_worker: bool = False
