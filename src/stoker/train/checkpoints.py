"""Checkpoints: written aside by Orbax, made whole by one rename, and checked when they are read."""

import functools
import logging
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.record.files import require_known_format

CHECKPOINT_FORMAT = 1
MANIFEST = "checkpoint.json"

Arrays = Mapping[str, NDArray[Any]]


class DamagedCheckpointError(UserError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {reason!s:.200}")


class Manifest(msgspec.Struct):
    step: int
    config: dict[str, Any]  # dotted keys
    data_fingerprint: str = ""
    eval_loss: float | None = None
    checksums: dict[str, int] = {}  # CRC-32 of each array, and of tokenizer.json
    format: int = CHECKPOINT_FORMAT


def _checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)


@functools.cache
def _orbax() -> Any:
    import orbax.checkpoint  # takes seconds, so only when needed

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # each fault that it logs it also raises
    show = sys.unraisablehook

    def unless_an_echo(unraisable: Any) -> None:
        # After a fault, which is reported, TensorStore's other reads and writes call back into Orbax's closed loop.
        if not (unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"):
            show(unraisable)

    sys.unraisablehook = unless_an_echo
    return orbax.checkpoint


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def manifest(self) -> Manifest:
        try:
            content = msgspec.json.decode((self.path / MANIFEST).read_bytes(), type=dict[str, Any])
            require_known_format(content.get("format"), CHECKPOINT_FORMAT, self.path)
            return msgspec.convert(content, Manifest)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DamagedCheckpointError(self.path, f"{MANIFEST}: {error}") from error

    def tokenizer_spec(self) -> str | None:
        expected, file = self.manifest().checksums.get("tokenizer.json"), self.path / "tokenizer.json"
        if expected is None:
            return None
        if not file.exists() or zlib.crc32(content := file.read_bytes()) != expected:
            raise DamagedCheckpointError(self.path, "tokenizer.json is missing or changed")
        return content.decode()

    def arrays(self, prefix: str = "") -> Arrays:
        """The arrays whose names start with `prefix`."""
        checksums, ocp = self.manifest().checksums, _orbax()
        wanted = [name for name in checksums if name.startswith(prefix) and name != "tokenizer.json"]
        arguments = ocp.args.PyTreeRestore(
            item=dict.fromkeys(wanted, 0),
            restore_args={name: ocp.RestoreArgs(restore_type=np.ndarray) for name in wanted},
            partial_restore=True,
        )
        try:
            with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
                arrays: Arrays = reader.restore((self.path / "arrays").absolute(), arguments)
        except Exception as error:  # Orbax and TensorStore raise many types for bad files
            raise DamagedCheckpointError(self.path, error) from error
        for name in wanted:
            if not isinstance(arrays.get(name), np.ndarray) or _checksum(arrays[name]) != checksums[name]:
                raise DamagedCheckpointError(self.path, f"{name} fails its checksum")
        return arrays


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_checkpoint(path: Path, manifest: Manifest, arrays: Arrays, tokenizer_spec: str | None) -> None:
    """`path` comes to exist only when all of it is on the disk."""
    draft = path.with_name(f".partial-{path.name}").absolute()
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        checksums = {name: _checksum(array) for name, array in arrays.items()}
        ocp = _orbax()
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False)) as writer:  # weights hardly shrink
            writer.save(draft / "arrays", dict(arrays))
        if tokenizer_spec is not None:
            (draft / "tokenizer.json").write_bytes(tokenizer_spec.encode())
            checksums["tokenizer.json"] = zlib.crc32(tokenizer_spec.encode())
        content = msgspec.json.encode(msgspec.structs.replace(manifest, checksums=checksums))
        (draft / MANIFEST).write_bytes(msgspec.json.format(content))
        for part in [*draft.rglob("*"), draft]:
            _sync(part)
        draft.rename(path)
        _sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"step-{step:08d}")

    def steps(self) -> list[int]:
        """Newest first."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.path.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def best_step(self) -> int | None:
        losses = {}
        for step in self.steps():
            try:
                losses[step] = self.at(step).manifest().eval_loss
            except DamagedCheckpointError:
                continue
        return min(((loss, step) for step, loss in losses.items() if loss is not None), default=(0, None))[1]

    def newest_sound(self, prefix: str, on_damage: Callable[[str], None]) -> tuple[Checkpoint, Arrays] | None:
        """None if there is no checkpoint at all. If there are only damaged ones, that is an error."""
        faults: list[DamagedCheckpointError] = []
        for checkpoint in map(self.at, self.steps()):
            try:
                checkpoint.tokenizer_spec()
                arrays = checkpoint.arrays(prefix)
            except DamagedCheckpointError as fault:
                faults.append(fault)
                continue
            for passed_over in faults:
                on_damage(f"{passed_over}. Using {checkpoint.path.name} instead.")
            return checkpoint, arrays
        if faults:
            raise UserError(f"{faults[0]}. No sound checkpoint is left in {self.path}; move it away to start anew.")
        return None

    def clear_after(self, step: int) -> None:
        """Make way for a run that resumes at `step`: drop unfinished saves, and set damaged later ones aside."""
        for leftover in self.path.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for later in (self.at(found).path for found in self.steps() if found > step):
            later.rename(later.with_name(f"damaged-{later.name}-{os.urandom(2).hex()}"))

    def prune(self, keep: int, keep_best: bool) -> None:
        best = self.best_step() if keep_best else None
        for old in (self.at(step).path for step in self.steps()[keep:] if step != best):
            shutil.rmtree(old.rename(old.with_name(f".partial-{old.name}")))  # a half-deleted one must not look whole
