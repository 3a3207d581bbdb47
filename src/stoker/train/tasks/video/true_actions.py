"""The actions that come with episodes: an array `actions` in their .npz file, or NAME.actions.npy beside them.

Action t is taken after frame t, and leads to frame t + 1.
"""

import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.common.errors import UserError
from stoker.common.units import counted
from stoker.train.tasks.video import numpy_files
from stoker.train.tasks.video.clips import Episodes
from stoker.train.tasks.video.frames import UnusableError
from stoker.train.tasks.video.sources import ACTIONS_SUFFIX, Source

MAX_ACTIONS = 4096  # different ones
_MAX_BYTES = 1 << 30
Actions = NDArray[np.int32]


def _beside(source: Source) -> Path:
    own = source.files[0]
    return (
        own.parent.with_name(own.parent.name + ACTIONS_SUFFIX)
        if source.kind == "frames"
        else own.with_suffix(ACTIONS_SUFFIX)
    )


def _stored(source: Source) -> NDArray[Any] | None:
    if _beside(source).exists():
        with _beside(source).open("rb") as file:
            return numpy_files.small_array(file, _MAX_BYTES)
    if source.files[0].suffix.lower() == ".npz" and zipfile.is_zipfile(source.files[0]):
        with zipfile.ZipFile(source.files[0]) as archive:
            if "actions.npy" in archive.namelist():
                return numpy_files.small_array(archive.open("actions.npy"), _MAX_BYTES)
    return None


def require_in_range(actions: Any, count: int, where: str) -> None:
    outside = [action for action in (min(actions, default=0), max(actions, default=0)) if not 0 <= action < count]
    if outside:
        raise UserError(f"{where} has the action {int(outside[0])}, and actions go from 0 to {count - 1:,}.")


def actions_of(source: Source, lengths: Sequence[int], count: int | None) -> list[Actions] | None:
    """For each of its episodes, which have so many frames, those between its frames. There are `count` kinds."""
    try:
        stored = _stored(source)
    except (UnusableError, OSError, *numpy_files.FAULTS) as error:
        raise UserError(f"The actions of {source.name} cannot be read: {error!s:.100}.") from error
    if stored is None:
        return None
    if stored.ndim > 1 and stored.shape[-1] == 1 and stored.shape != (len(lengths), 1):  # a column
        stored = stored[..., 0]
    rows = np.atleast_2d(stored)
    if rows.ndim != 2 or len(rows) != len(lengths):
        raise UserError(
            f"{source.name} has {counted(len(lengths), 'episode')}, and actions of shape {stored.shape}. "
            "Each episode needs a row with one whole number for each frame."
        )
    if not np.isfinite(rows).all() or (rows % 1).any():
        raise UserError(f"{source.name} has actions that are not whole numbers.")
    found = []
    for row, length in zip(rows, lengths, strict=True):
        if len(row) not in (length, length - 1):
            raise UserError(
                f"{source.name} has {counted(len(row), 'action')} for {counted(length, 'frame')}. "
                "It needs one after each frame that data.fps keeps, and may leave out the last."
            )
        require_in_range(row[: length - 1].tolist(), count or MAX_ACTIONS, source.name)
        found.append(row[: length - 1].astype(np.int32))
    return found


def actions_by_start(episodes: Episodes, count: int | None) -> dict[int, Actions]:
    """Of the chosen episodes that have any, by where each starts in the cache."""
    by_source = defaultdict(list)
    for episode in episodes.all:
        by_source[episode.source].append(episode)
    found: dict[int, Actions] = {}
    for number in sorted({episode.source for episode in episodes.chosen}):
        own = by_source[number]
        actions = actions_of(episodes.sources[number], [episode.length for episode in own], count)
        found |= zip((episode.start for episode in own), actions or (), strict=False)
    return {episode.start: found[episode.start] for episode in episodes.chosen if episode.start in found}
