"""A run's lines for one chart. A line with too many readings keeps the lowest and highest of each stretch of x."""

import math
import zlib
from typing import Annotated, Any

import msgspec
import numpy as np

from stoker.common.safetext import strict_number
from stoker.record.history import NO_RANK, Floats
from stoker.web.axes import Axes, Axis
from stoker.web.cache import tracks
from stoker.web.cache.context import tracks_named
from stoker.web.cache.database import Cache
from stoker.web.cache.tracks import STEP, TIME, TOTAL, VALUE, WEIGHT, Chunk, Track
from stoker.web.reduction import reduced

MAX_RUNS = 200
MAX_RANKS = 64
MAX_POINTS_IN_ALL = 400_000


class CurvesQuery(msgspec.Struct, forbid_unknown_fields=True):
    runs: Annotated[list[str], msgspec.Meta(max_length=MAX_RUNS)]
    key: str
    axis: Axis = "step"
    low: float | None = None
    high: float | None = None
    points: Annotated[int, msgspec.Meta(ge=16, le=20_000)] = 1000
    every_rank: bool = False
    cursors: dict[str, dict[str, str]] = {}  # by run and line


def bounds(axes: Axes, axis: Axis, chunks: list[Chunk]) -> tuple[Floats, Floats]:
    """The least and greatest x of each chunk."""
    table = np.array([chunk[2:6] for chunk in chunks], float).reshape(-1, 4).T
    return axes.along(axis, table[0], table[2]), axes.along(axis, table[1], table[3])


def _listed(values: Floats) -> list[Any]:
    listed: list[Any] = values.tolist()
    return listed if np.isfinite(values).all() else list(map(strict_number, listed))


def _cursor(axes: Axes, axis: Axis, length: int, reading: Floats) -> str:
    """With the reading's x, since a run's tokens and start may become known after its readings."""
    x = axes.along(axis, reading[[STEP]], reading[[TIME]])
    return f"{length}.{zlib.crc32(reading.tobytes() + x.tobytes())}"


def _resumed(cache: Cache, axes: Axes, axis: Axis, track: Track, cursor: str) -> int:
    """How many readings the client has, if the last of them is still what it was."""
    number = cursor.partition(".")[0]
    if not number.isdecimal() or len(number) > 12 or not 0 < (length := int(number)) <= track.length:
        return 0
    if length == track.length:
        return length * (cursor == _cursor(axes, axis, length, track.last))
    chunk = tracks.chunks_of(cache, track, length - 1)[0]
    reading = tracks.readings_of(cache, track, chunk)[:, length - 1 - chunk.first]
    return length * (cursor == _cursor(axes, axis, length, reading))


def _line(cache: Cache, axes: Axes, track: Track, query: CurvesQuery, points: int, after: int) -> dict[str, Any]:
    low, high = -math.inf if query.low is None else query.low, math.inf if query.high is None else query.high
    chunks = tracks.chunks_of(cache, track, after)
    least, most = bounds(axes, query.axis, chunks)
    touched, inside = (most >= low) & (least <= high), (least >= low) & (most <= high)
    whole = [chunk.first >= after and bool(within) for chunk, within in zip(chunks, inside, strict=True)]
    coarse = sum(chunk.length for chunk, within in zip(chunks, whole, strict=True) if within) > tracks.BLOCK * points
    parts = [np.empty((6, 0))]
    for chunk, wanted, within in zip(chunks, touched, whole, strict=True):
        if within and coarse:
            parts.append(tracks.outline_of(cache, track, chunk))
        elif wanted:
            parts.append(tracks.weighted(tracks.readings_of(cache, track, chunk)[:, max(0, after - chunk.first) :]))
    entries = np.hstack(parts)
    x = axes.along(query.axis, entries[STEP], entries[TIME])
    # One reading past each edge lets the line run out of the picture.
    left, right = x < low, x > high
    shown = ~left & ~right
    shown[:-1] |= left[:-1] & ~left[1:]
    shown[1:] |= right[1:] & ~right[:-1]
    if not (shown := shown & np.isfinite(x)).all():
        x, entries = x[shown], entries[:, shown]
    if len(x) <= points and not (coarse and len(x)):
        return {"x": x.tolist(), "y": _listed(entries[VALUE]), "mean": None}
    rows, stretch = reduced(x, entries[VALUE], points)
    means = (np.bincount(stretch, entries[TOTAL]) / np.bincount(stretch, entries[WEIGHT]))[stretch[rows]]
    values = entries[VALUE, rows]
    return {"x": x[rows].tolist(), "y": _listed(values), "mean": _listed(np.where(np.isfinite(means), means, values))}


def lines_of(cache: Cache, run: str, query: CurvesQuery) -> list[dict[str, Any]]:
    axes, found = cache.get("axes", Axes) or Axes(), tracks_named(cache, query.key)
    ranks = sorted({track.rank for track in found})
    chosen = (
        [track for track in found if track.rank in ranks[:MAX_RANKS]] if query.every_rank else tracks.leading(found)
    )
    points = max(16, min(query.points, MAX_POINTS_IN_ALL // max(1, len(chosen) * len(query.runs))))
    lines = []
    for track in sorted(chosen, key=lambda track: (track.attempt, track.rank)):
        name = f"{track.attempt}/{track.rank}"
        after = _resumed(cache, axes, query.axis, track, query.cursors.get(run, {}).get(name, ""))
        resumed_at = min((one.first_step for one in found if one.attempt > track.attempt), default=None)
        by_steps = query.axis in ("step", "tokens") and not track.stepless
        lines.append(
            {
                "run": run,
                "line": name,
                "attempt": track.attempt,
                "rank": None if track.rank == NO_RANK else track.rank,
                "ranks": len(ranks),
                "readings": track.length,
                "stepless": bool(track.stepless),
                "redone_from": axes.moment(resumed_at, None)[query.axis] if by_steps else None,
                "cursor": _cursor(axes, query.axis, track.length, track.last),
                "appended": after > 0,
            }
            | _line(cache, axes, track, query, points, after)
        )
    return lines
