"""Readings in the cache. A track is one key's readings from one attempt and rank, cut into chunks.

Each chunk also has an outline: of every 64 readings the lowest, the highest and the first that is not finite. A wide
view reads only outlines, and still shows every spike.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stoker.record.history import Floats, Ints
from stoker.web.cache.database import Cache

# The rows of an array of readings. PLACE holds the bits of an integer. An outline has the last two as well: the number
# and the sum of the finite readings that an entry stands for.
VALUE, STEP, TIME, PLACE, WEIGHT, TOTAL = range(6)
CHUNK = 8192
BLOCK = 64


class Track(NamedTuple):
    id: int
    key: str
    of_system: bool
    attempt: int
    rank: int
    length: int
    last: Floats  # its last reading
    first_step: float
    stepless: bool  # its steps only number the readings


class Chunk(NamedTuple):
    first: int
    length: int
    min_step: float
    max_step: float
    min_time: float | None
    max_time: float | None
    min_place: int
    max_place: int


def stacked(values: Floats, steps: Floats, times: Floats, places: Ints) -> Floats:
    return np.stack([values, steps, times, np.ascontiguousarray(places).view(np.float64)])


def places_of(readings: Floats) -> Ints:
    places: Ints = readings[PLACE].view(np.int64)
    return places


def weighted(readings: Floats) -> Floats:
    """Readings in the shape of an outline, where each stands for itself."""
    finite = np.isfinite(readings[VALUE])
    return np.vstack([readings, finite, np.where(finite, readings[VALUE], 0)])


def _outline(readings: Floats) -> Floats:
    count = readings.shape[1]
    values = np.append(readings[VALUE], np.full(-count % BLOCK, np.nan)).reshape(-1, BLOCK)
    finite, starts = np.isfinite(values), np.arange(0, count, BLOCK)
    lowest = starts + np.where(finite, values, np.inf).argmin(1)
    highest = starts + np.where(finite, values, -np.inf).argmax(1)
    chosen = np.zeros(count + BLOCK, bool)
    chosen[lowest] = chosen[highest] = chosen[(starts + finite.argmin(1))[~finite.all(1)]] = chosen[[0, count - 1]] = (
        True
    )
    rows = np.flatnonzero(chosen[:count])
    shares = np.zeros((2, len(rows)))
    with np.errstate(all="ignore"):
        shares[:, np.searchsorted(rows, lowest)] = finite.sum(1), np.where(finite, values, 0).sum(1)
    return np.vstack([readings[:, rows], shares])


def all_tracks(cache: Cache, key: str | None = None) -> list[Track]:
    chosen = ("", ()) if key is None else ("WHERE key = ?", (key,))
    rows = cache.execute(f"SELECT * FROM tracks {chosen[0]} ORDER BY id", chosen[1])
    return [Track(*row[:6], np.frombuffer(row[6]), *row[7:]) for row in rows]  # type: ignore[call-arg]


def leading(tracks: list[Track]) -> list[Track]:
    """Of one key's tracks, one for each attempt: the lowest rank that has its fair share of the readings."""
    found = []
    for attempt in sorted({track.attempt for track in tracks}):
        own = [track for track in tracks if track.attempt == attempt]
        most = max(track.length for track in own)
        found.append(min((track for track in own if 2 * track.length >= most), key=lambda track: track.rank))
    return found


def chunks_of(cache: Cache, track: Track, after: int = 0) -> list[Chunk]:
    """Those that hold any reading from index `after` on."""
    columns = "first, count, min_step, max_step, min_time, max_time, min_place, max_place"
    query = f"SELECT {columns} FROM chunks WHERE track = ? AND first > ? AND first + count > ? ORDER BY first"
    return list(map(Chunk._make, cache.execute(query, (track.id, after - CHUNK, after))))


def _blob(cache: Cache, column: str, track: int, first: int, rows: int) -> Floats:
    query = f"SELECT {column} FROM chunks WHERE track = ? AND first = ?"
    return np.frombuffer(cache.execute(query, (track, first)).fetchone()[0]).reshape(rows, -1)


def readings_of(cache: Cache, track: Track, chunk: Chunk) -> Floats:
    return _blob(cache, "readings", track.id, chunk.first, 4)


def outline_of(cache: Cache, track: Track, chunk: Chunk) -> Floats:
    return _blob(cache, "outline", track.id, chunk.first, 6)


def _with_every_step(readings: Floats, length: int, stepless: bool, last_step: float) -> Floats:
    steps = readings[STEP]
    if stepless:
        steps[:] = np.arange(length + 1, length + 1 + len(steps))
    elif (missing := ~np.isfinite(steps)).any():  # such a reading stands at the step before
        steps[:] = np.append(last_step, steps)[
            np.maximum.accumulate(np.where(missing, 0, np.arange(1, len(steps) + 1)))
        ]
    return readings


def _chunk_rows(track: int, first: int, readings: Floats) -> Iterator[tuple[object, ...]]:
    for begin in range(0, readings.shape[1], CHUNK):
        part = readings[:, begin : begin + CHUNK]
        bounds = [float(bound.reduce(part[row])) for row in (STEP, TIME) for bound in (np.fmin, np.fmax)]
        places = int(places_of(part).min()), int(places_of(part).max())
        yield track, first + begin, part.shape[1], *bounds, *places, _outline(part).tobytes(), part.tobytes()


def append(cache: Cache, name: tuple[str, bool, int, int], readings: Floats, stepless: bool = False) -> None:
    """`name` is the key, whether it is of the system, the attempt and the rank."""
    query = "SELECT id, count, last FROM tracks WHERE key = ? AND of_system = ? AND attempt = ? AND rank = ?"
    track, length, last = cache.execute(query, name).fetchone() or (None, 0, bytes(32))
    readings = _with_every_step(readings, length, stepless, np.frombuffer(last)[STEP])
    totals = length + readings.shape[1], readings[:, -1].tobytes()
    if track is None:
        row = (*name, *totals, float(readings[STEP].min()), stepless)
        track = cache.execute("INSERT INTO tracks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid or 0
    else:
        cache.execute("UPDATE tracks SET count = ?, last = ? WHERE id = ?", (*totals, track))
        # Small chunks merge as a binary counter carries, so a live run neither rewrites much nor piles up scraps.
        query = "SELECT first, count FROM chunks WHERE track = ? ORDER BY first DESC LIMIT 16"
        for first, count in cache.execute(query, (track,)).fetchall():
            if count == CHUNK or count > 2 * readings.shape[1]:
                break
            readings, length = np.hstack([_blob(cache, "readings", track, first, 4), readings]), first
            cache.execute("DELETE FROM chunks WHERE track = ? AND first = ?", (track, first))
    cache.executemany(f"INSERT INTO chunks VALUES ({', '.join('?' * 11)})", _chunk_rows(track, length, readings))
