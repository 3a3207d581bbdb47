"""Episodes as tokens and actions, which are worked out once and cached."""

import hashlib
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.common.units import counted
from stoker.train.data.cache_root import cached
from stoker.train.tasks.dynamics.world import Codec
from stoker.train.tasks.video.clips import Episode, Episodes, Windows
from stoker.train.tasks.video.true_actions import Actions

CACHE_FORMAT = 1
_CLIPS_AT_ONCE = 16  # of an episode, so that a long one is never in memory whole


def _rows(codec: Codec, episodes: Episodes, episode: Episode, true: Actions | None) -> Iterator[NDArray[Any]]:
    """For each frame, its tokens and then the action after it. The last frame's is never read."""
    step = _CLIPS_AT_ONCE * codec.clip_length
    for first in range(0, episode.length, step):
        frames = episodes.part(episode, first, step + 1)
        tokens = codec.tokens(frames[:step])
        actions = codec.latent_actions(frames) if true is None else true[first : first + step]
        yield np.column_stack([tokens, np.append(actions, 0)[: len(tokens)]])


def digest_of(episodes: Episodes, true: dict[int, Actions]) -> str:
    actions = (true[episode.start].tobytes() for episode in episodes.chosen if episode.start in true)
    return hashlib.sha256(b"".join(actions)).hexdigest()


def token_file(codec: Codec, episodes: Episodes, true: dict[int, Actions]) -> Path:
    """Without `true` actions, they are latent."""
    lengths = [episode.length for episode in episodes.chosen]
    width = math.prod(codec.grid) + 1

    def opened(folder: Path) -> Path | None:
        file = folder / "tokens.bin"
        return file if file.exists() and file.stat().st_size == 4 * width * sum(lengths) else None

    def write(folder: Path) -> None:
        print(f"Tokenizing {counted(sum(lengths), 'frame')}", file=sys.stderr)
        with (folder / "tokens.bin").open("wb") as out:
            for episode in episodes.chosen:
                for rows in _rows(codec, episodes, episode, true.get(episode.start)):
                    out.write(rows.astype(np.int32).tobytes())

    digests = [episode.digest for episode in episodes.chosen]
    recipe = (CACHE_FORMAT, codec.checksums, codec.clip_length, episodes.size, digests, digest_of(episodes, true))
    return cached("video-tokens", recipe, opened, write)


def token_windows(codec: Codec, episodes: Episodes, file: Path, frames: int) -> Windows:
    """Each is [frames, patches + 1], and begins where one of the tokenizer's clips does."""
    firsts = np.cumsum([0, *(episode.length for episode in episodes.chosen[:-1])])
    shape = (frames, math.prod(codec.grid) + 1)
    return replace(episodes.windows(frames, codec.clip_length), file=file, shape=shape, dtype=np.int32, firsts=firsts)
