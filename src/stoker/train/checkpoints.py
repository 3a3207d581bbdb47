"""Checkpoints: written aside, made whole by one rename, and checked when they are read.

Each process writes one part. Arrays are stored in their plain form, whole or in pieces, so any mesh can read them.
"""

import os
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.record.files import require_known_format
from stoker.train.array_files import Arrays, read_orbax, read_safetensors, write_orbax, write_safetensors
from stoker.train.pieces import Blanks, Box, Piece, joined_copies

CHECKPOINT_FORMAT = 2  # format 1 is the case of one process, which still writes that
MANIFEST, TOKENIZER = "checkpoint.json", "tokenizer.json"
WHOLE = "arrays"  # the only part of a checkpoint of format 1

Checksums = dict[str, int]


class DamagedCheckpointError(UserError):
    def __init__(self, where: object, reason: object) -> None:
        super().__init__(f"The checkpoint {where} is damaged: {reason!s:.200}")
        self.where, self.reason = str(where), str(reason)


class Manifest(msgspec.Struct):
    step: int
    config: dict[str, Any]  # dotted keys
    data_fingerprint: str = ""
    eval_loss: float | None = None
    checksums: Checksums = {}  # CRC-32 of each whole array, and of tokenizer.json
    format: int = 1
    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]*$")] = ""  # tells two saves of one step apart
    shards: dict[Annotated[str, msgspec.Meta(pattern=r"^shard-\d+$")], Checksums] = {}  # of each process's pieces

    @property
    def parts(self) -> dict[str, Checksums]:
        """By the name of their folders."""
        return self.shards or {WHOLE: {key: crc for key, crc in self.checksums.items() if key != TOKENIZER}}


def _key_of(piece: Piece) -> str:
    return f"{piece.name}@{','.join(f'{start}-{end}' for start, end in piece.box)}"


def _name_and_box(key: str) -> tuple[str, Box | None]:
    name, is_piece, spans = key.partition("@")
    return name, tuple((int(a), int(b)) for a, b in re.findall(r"(\d+)-(\d+)", spans)) if is_piece else None


def _checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def holding(self, name: str) -> Iterator[Path]:
        """One of its files or parts, on the local disk."""
        yield self.path / name

    def manifest(self) -> Manifest:
        try:
            with self.holding(MANIFEST) as file:
                content = msgspec.json.decode(file.read_bytes(), type=dict[str, Any])
            require_known_format(content.get("format"), CHECKPOINT_FORMAT, self.path)
            return msgspec.convert(content, Manifest)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DamagedCheckpointError(self, f"{MANIFEST}: {error}") from error

    def tokenizer_spec(self) -> str | None:
        if (expected := self.manifest().checksums.get(TOKENIZER)) is None:
            return None
        with self.holding(TOKENIZER) as file:
            if not file.exists() or zlib.crc32(content := file.read_bytes()) != expected:
                raise DamagedCheckpointError(self, f"{TOKENIZER} is missing or changed")
        return content.decode()

    def _read(self, part: str, checksums: Checksums) -> Arrays:
        with self.holding(part) as folder:
            try:
                arrays = (read_orbax if part == WHOLE else read_safetensors)(folder, checksums)
            except Exception as error:  # the libraries raise many types for bad files
                raise DamagedCheckpointError(self, error) from error
        for key, expected in checksums.items():
            if not isinstance(arrays.get(key), np.ndarray) or _checksum(arrays[key]) != expected:
                raise DamagedCheckpointError(self, f"{key} is missing or fails its checksum")
        return arrays

    def pieces(self, wanted: Callable[[str, Box | None], bool]) -> Iterator[Piece]:
        """A part that has none of the wanted pieces is not opened."""
        for part, checksums in self.manifest().parts.items():
            if own := {key: crc for key, crc in checksums.items() if wanted(*_name_and_box(key))}:
                for key, array in self._read(part, own).items():
                    name, box = _name_and_box(key)
                    yield Piece(name, tuple(start for start, _ in box), array) if box else Piece.whole(name, array)

    def fill(self, blanks: Blanks) -> None:
        for piece in self.pieces(blanks.wants):
            blanks.fill(piece)
        if lacking := blanks.unfilled():
            raise DamagedCheckpointError(self, f"it lacks all or part of {lacking[0]}")

    def arrays(self, prefix: str = "") -> Arrays:
        """The arrays whose names start with `prefix`, whole."""
        pieces = list(self.pieces(lambda name, _: name.startswith(prefix)))
        if self.manifest().shards:
            pieces = list(joined_copies(pieces))
        arrays = {piece.name: piece.array for piece in pieces if not any(piece.start)}
        if len(arrays) < len(pieces):
            raise DamagedCheckpointError(self, "some of its pieces are missing")
        return arrays


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class Draft:
    """A checkpoint in the making. `path` comes to exist only when all of it is on the disk."""

    path: Path

    @property
    def _folder(self) -> Path:
        return self.path.with_name(f".partial-{self.path.name}").absolute()

    def write_part(self, part: str, pieces: Iterable[Piece]) -> Checksums:
        arrays = {piece.name if part == WHOLE else _key_of(piece): piece.array for piece in pieces}
        self._folder.mkdir(parents=True, exist_ok=True)
        if arrays:
            (write_orbax if part == WHOLE else write_safetensors)(self._folder / part, arrays)
            _sync(*(self._folder / part).rglob("*"), self._folder / part)
        return {key: _checksum(array) for key, array in arrays.items()}

    def commit(self, manifest: Manifest, parts: Mapping[str, Checksums], tokenizer_spec: str | None) -> None:
        checksums, shards = (
            dict(parts.get(WHOLE, {})),
            {name: own for name, own in parts.items() if name != WHOLE and own},
        )
        if tokenizer_spec is not None:
            (self._folder / TOKENIZER).write_bytes(tokenizer_spec.encode())
            checksums[TOKENIZER] = zlib.crc32(tokenizer_spec.encode())
        manifest = msgspec.structs.replace(manifest, checksums=checksums, shards=shards, format=2 if shards else 1)
        (self._folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        _sync(*self._folder.glob("*.json"), self._folder)
        self._folder.rename(self.path)
        _sync(self.path.parent)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def write_checkpoint(path: Path, manifest: Manifest, arrays: Arrays, tokenizer_spec: str | None) -> None:
    (draft := Draft(path)).discard()
    try:
        checksums = draft.write_part(WHOLE, (Piece.whole(name, array) for name, array in arrays.items()))
        draft.commit(manifest, {WHOLE: checksums}, tokenizer_spec)
    finally:
        draft.discard()


Found = TypeVar("Found")


def first_sound(
    checkpoints: Sequence[Checkpoint], read: Callable[[Checkpoint], Found], on_damage: Callable[[str], None]
) -> tuple[Checkpoint, Found] | None:
    """None if there is no checkpoint at all. If there are only damaged ones, that is an error."""
    faults: list[DamagedCheckpointError] = []
    for checkpoint in checkpoints:
        try:
            found = read(checkpoint)
        except DamagedCheckpointError as fault:
            faults.append(fault)
            continue
        for passed_over in faults:
            on_damage(f"{passed_over}. Using {checkpoint.path.name} instead.")
        return checkpoint, found
    if faults:
        folders = " or ".join(dict.fromkeys(str(checkpoint).rpartition("/")[0] for checkpoint in checkpoints))
        raise UserError(f"{faults[0]}. No sound checkpoint is left in {folders}; move it away to start anew.")
    return None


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

    def clear_after(self, step: int) -> None:
        """Make way for a run that resumes at `step`: drop unfinished saves, and set damaged later ones aside."""
        for leftover in self.path.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for later in (self.at(found).path for found in self.steps() if found > step):
            later.rename(later.with_name(f"damaged-{later.name}-{os.urandom(2).hex()}"))

    def prune(self, keep: int, keep_best: bool, in_use: Collection[int] = ()) -> None:
        spared = {*in_use, self.best_step() if keep_best else None}
        for old in (self.at(step).path for step in self.steps()[keep:] if step not in spared):
            shutil.rmtree(old.rename(old.with_name(f".partial-{old.name}")))  # a half-deleted one must not look whole
