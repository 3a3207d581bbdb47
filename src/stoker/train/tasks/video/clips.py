"""Episodes, decoded once into a cache, and the windows of frames that training takes from them."""

import hashlib
import itertools
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from stoker.common.errors import UserError
from stoker.common.units import counted
from stoker.train.config.schema import Config
from stoker.train.data.batches import Examples
from stoker.train.data.cache_root import cached, stamps_of
from stoker.train.data.sources import find_files
from stoker.train.tasks.base import Data
from stoker.train.tasks.video.frames import Size, UnusableError
from stoker.train.tasks.video.sources import Source, numbered_frames, sources_of

CACHE_FORMAT = 2
_NAMED_SKIPS = 20


class Episode(msgspec.Struct, array_like=True):
    name: str
    start: int  # in the cache, in frames
    length: int
    digest: str
    source: int  # its file's number


class _Manifest(msgspec.Struct):
    episodes: list[Episode]
    skipped: list[str]


def _append(source: Source, number: int, out: IO[bytes], size: Size, fps: float | None) -> list[Episode]:
    episodes, frame_bytes = [], 3 * size.height * size.width
    for _, numbered in itertools.groupby(numbered_frames(source, size, fps), lambda pair: pair[0]):
        start, digest = out.tell() // frame_bytes, hashlib.sha256()
        for _, frame in numbered:
            out.write(content := frame.tobytes())
            digest.update(content)
        episodes.append(Episode(source.name, start, out.tell() // frame_bytes - start, digest.hexdigest()[:16], number))
    if not episodes:
        raise UnusableError("has no frames")
    return episodes


def _write(folder: Path, sources: Sequence[Source], size: Size, fps: float | None) -> None:
    manifest, console = _Manifest([], []), Console(stderr=True)
    if not console.is_terminal:
        print(f"Decoding {counted(len(sources), 'video')}", file=sys.stderr)
    with (folder / "frames.bin").open("wb") as out:
        shown = track(sources, "Decoding", console=console, transient=True, disable=not console.is_terminal)
        for number, source in enumerate(shown):
            start = out.tell()
            try:
                manifest.episodes += _append(source, number, out, size, fps)
            except UnusableError as error:
                manifest.skipped.append(f"{source.name} {error}".encode(errors="replace").decode())
                out.truncate(out.seek(start))
        out.flush()
        os.fsync(out.fileno())
    for episode in manifest.episodes:
        episode.name = episode.name.encode(errors="replace").decode()
    (folder / "manifest.json").write_bytes(msgspec.json.encode(manifest))


def _open(folder: Path, size: Size) -> tuple[Path, _Manifest] | None:
    try:
        manifest = msgspec.json.decode((folder / "manifest.json").read_bytes(), type=_Manifest)
        expected = 3 * size.height * size.width * sum(episode.length for episode in manifest.episodes)
        return (folder / "frames.bin", manifest) if (folder / "frames.bin").stat().st_size == expected else None
    except (OSError, msgspec.DecodeError):
        return None


@dataclass(frozen=True)
class Windows:
    """Runs of frames within one episode. They are read, not mapped, so memory does not grow with the data."""

    file: Path
    shape: tuple[int, ...]  # the frames, and the shape of each
    dtype: Any
    firsts: NDArray[np.int64]  # each episode's first frame
    ends: NDArray[np.int64]  # how many windows the episodes up to each have
    stride: int
    kept: int  # an even spread of so many

    def __len__(self) -> int:
        return self.kept

    def at_most(self, count: int) -> "Windows":
        return replace(self, kept=min(int(self.ends[-1]), count))

    def starts(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """In the file, in frames."""
        indices = indices if self.kept == self.ends[-1] else indices * self.ends[-1] // self.kept
        episodes = np.searchsorted(self.ends, indices, "right")
        starts: NDArray[np.int64] = self.firsts[episodes] + (indices - np.append(0, self.ends)[episodes]) * self.stride
        return starts

    def __getitem__(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        clips = np.empty((len(indices), *self.shape), self.dtype)
        with self.file.open("rb", buffering=0) as file:
            for clip, start in zip(clips, self.starts(indices).tolist(), strict=True):
                file.seek(start * clip[0].nbytes)
                if file.readinto(clip.data.cast("B")) != clip.nbytes:
                    raise OSError(f"{self.file} has been cut short")
        return clips

    def whole(self) -> NDArray[Any]:
        return self[np.arange(len(self))]


@dataclass(frozen=True)
class Episodes:
    """Some of those in one cache."""

    file: Path
    size: Size
    chosen: Sequence[Episode]
    all: Sequence[Episode]
    sources: Sequence[Source]

    def windows(self, frames: int, stride: int) -> Windows:
        ends = np.cumsum([max(0, (episode.length - frames) // stride + 1) for episode in self.chosen])
        firsts = np.array([episode.start for episode in self.chosen])
        return Windows(self.file, (frames, *self.size, 3), np.uint8, firsts, ends, stride, int(ends[-1]))

    def part(self, episode: Episode, first: int, frames: int) -> NDArray[np.uint8]:
        """Up to so many of its frames."""
        shape = (min(frames, episode.length - first), *self.size, 3)
        offset = (episode.start + first) * math.prod(shape[1:])
        return np.fromfile(self.file, np.uint8, math.prod(shape), offset=offset).reshape(shape)


@dataclass(frozen=True)
class Footage:
    train: Episodes
    held_out: Episodes | None
    skipped: int
    remarks: tuple[str, ...]

    def as_data(self, train: Examples, held_out: Examples | None, *identity: str) -> Data:
        """`identity` is what else the examples depend on than the frames."""
        episodes, held = self.train.chosen, self.held_out.chosen if self.held_out else []
        count, held_count = (sum(episode.length for episode in own) for own in (episodes, held))
        summary = f"{count:,} training frames in {counted(len(episodes), 'episode')}"
        if held:
            summary += f", {held_count:,} held out in {len(held):,}"
        digests = " ".join([*(episode.digest for episode in episodes), *identity])
        facts = {"train_frames": count, "skipped_files": self.skipped}
        return Data(train, held_out, hashlib.sha256(digests.encode()).hexdigest(), summary, facts, self.remarks)

    def as_clips(self, frames: int, evaluated: int) -> Data:
        """Training takes all windows, and an evaluation at most `evaluated` that do not overlap."""
        held_out = self.held_out.windows(frames, frames).at_most(evaluated) if self.held_out else None
        return self.as_data(self.train.windows(frames, 1), held_out)


def _usable(config: Config, patterns: Sequence[str], key: str, skipped: list[str]) -> Episodes:
    data, frames, files = config.data, config.model.context, find_files(patterns, key)
    size, sources = Size(data.height, data.width), sources_of(files)
    recipe = (CACHE_FORMAT, stamps_of(files), size, data.fps)
    file, manifest = cached(
        "clips", recipe, partial(_open, size=size), lambda folder: _write(folder, sources, size, data.fps)
    )
    short = [episode for episode in manifest.episodes if episode.length < frames]
    own = manifest.skipped + [
        f"{one.name} has {counted(one.length, 'frame')}, and a clip needs {frames}" for one in short
    ]
    if len(short) == len(manifest.episodes):
        why = (
            "; ".join(own[:3]) + f"; and {len(own) - 3:,} more" * (len(own) > 3)
            if own
            else "it holds no video, frames, NumPy or TFRecord file"
        )
        raise UserError(f"{key}: there is no usable clip in {', '.join(patterns)}: {why}.")
    skipped += own
    long_enough = [episode for episode in manifest.episodes if episode.length >= frames]
    return Episodes(file, size, long_enough, manifest.episodes, sources)


def split(episodes: Sequence[Episode], fraction: float) -> tuple[list[Episode], list[Episode]]:
    """By their content, so that neither names nor order matter, and copies stay on one side."""
    digests = sorted({episode.digest for episode in episodes})
    held = set(digests[: min(len(digests) - 1, max(round(len(digests) * fraction), fraction > 0))])
    ordered = sorted(episodes, key=lambda episode: episode.digest)
    return [one for one in ordered if one.digest not in held], [one for one in ordered if one.digest in held]


def load_footage(config: Config) -> Footage:
    data = config.data
    if not data.path:
        raise UserError("No data to train on. Add data.path=FILE, a folder or a quoted glob.")
    skipped: list[str] = []
    found = _usable(config, data.path, "data.path", skipped)
    train, held = split(found.chosen, 0 if data.val_path or config.overfit else data.val_fraction)
    held_out = replace(found, chosen=held) if held else None
    if data.val_path:
        held_out = _usable(config, data.val_path, "data.val_path", skipped)
    remarks = [f"Skipped: {text}." for text in skipped[:_NAMED_SKIPS]]
    if skipped:
        remarks.append(f"Files or episodes that were skipped: {len(skipped):,}.")
    if not held_out and data.val_fraction and not config.overfit:
        remarks.append("There is only one episode, so none is held out and nothing is evaluated.")
    return Footage(replace(found, chosen=train), held_out, len(skipped), tuple(remarks))
