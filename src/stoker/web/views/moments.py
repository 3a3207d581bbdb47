"""From a point on a curve to the console line of that moment, and back."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import msgspec
import numpy as np

from stoker.common.errors import UserError
from stoker.record.history import MAX_PIECE, Floats, place, source_and_line, source_of
from stoker.web.axes import Axes, Axis
from stoker.web.cache import pages, tracks
from stoker.web.cache.context import Context, context_of, tracks_named
from stoker.web.cache.database import Cache
from stoker.web.cache.tracks import STEP, TIME, VALUE, Track
from stoker.web.views.curves import bounds

_SAME_MOMENT = 1e-9  # of x, relatively


class MomentQuery(msgspec.Struct, forbid_unknown_fields=True):
    run: str
    key: str | None = None
    axis: Axis = "step"
    x: float | None = None
    y: float | None = None
    attempt: int | None = None
    rank: int | None = None
    file: str | None = None
    line: Annotated[int, msgspec.Meta(ge=1, lt=1 << 30)] | None = None
    time: float | None = None


def _nearest(candidates: Iterable[tuple[float, Any]], measure: Callable[[Any], tuple[float, Any]]) -> Any:
    """Each candidate comes with the least distance that it could give, so few have to be opened."""
    best, found = math.inf, None
    for least, candidate in sorted((pair for pair in candidates if pair[0] < math.inf), key=lambda pair: pair[0]):
        if least > best or best == 0:
            break
        distance, result = measure(candidate)
        if distance < best:
            best, found = distance, result
    return found


def _closest(distances: Floats) -> tuple[float, int]:
    distances = np.where(np.isnan(distances), np.inf, distances)
    row = int(distances.argmin())
    return float(distances[row]), row


def _lines_before(places: "np.ndarray", where: int) -> Floats:
    """How far before a place each of these lies, in its file."""
    return np.where(
        (source_of(places) == source_and_line(where)[0]) & (places <= where | MAX_PIECE), np.abs(where - places), np.inf
    )


def _least_before(least: int, most: int, where: int) -> float:
    return (
        math.inf
        if least > where | MAX_PIECE or source_and_line(most)[0] < source_and_line(where)[0]
        else max(0, (where & ~MAX_PIECE) - most)
    )


def _line_at_place(cache: Cache, where: int) -> int | None:
    def measure(first: int) -> tuple[float, int]:
        distance, row = _closest(_lines_before(pages.facts_of(cache, first)["place"], where))
        return distance, first + row

    rows = cache.execute("SELECT first, min_place, max_place FROM pages")
    found: int | None = _nearest(((_least_before(least, most, where), first) for first, least, most in rows), measure)
    return found


def _line_at_time(cache: Cache, time: float) -> int | None:
    def measure(first: int) -> tuple[float, int]:
        distance, row = _closest(np.abs(pages.facts_of(cache, first)["time"] - time))
        return distance, first + row

    rows = cache.execute("SELECT first, min_time, max_time FROM pages WHERE min_time NOT NULL")
    found: int | None = _nearest(((max(0, least - time, time - most), first) for first, least, most in rows), measure)
    return found


def _reading_at(cache: Cache, own: list[Track], axes: Axes, axis: Axis, x: float, y: float | None) -> Any:
    def measure(candidate: Any) -> tuple[float, Any]:
        readings = tracks.readings_of(cache, *candidate)
        distances = np.abs(axes.along(axis, readings[STEP], readings[TIME]) - x)
        if y is not None:  # of several readings at one x, the one that was clicked
            distances += (readings[VALUE] != y) * _SAME_MOMENT * max(1e-3, min(abs(x), 1e3))
        distance, row = _closest(distances)
        return distance, (candidate[0], readings[:, row])

    candidates = []
    for track in reversed(own):  # the later attempt wins
        least, most = bounds(axes, axis, chunks := tracks.chunks_of(cache, track))
        gaps = np.maximum(0, np.maximum(least - x, x - most)).tolist()
        candidates += [(gap, (track, chunk)) for gap, chunk in zip(gaps, chunks, strict=True)]
    return _nearest(candidates, measure)


def _reading_before(cache: Cache, own: list[Track], where: int) -> Any:
    def measure(candidate: Any) -> tuple[float, Any]:
        readings = tracks.readings_of(cache, *candidate)
        distance, row = _closest(_lines_before(tracks.places_of(readings), where))
        return distance, (candidate[0], readings[:, row])

    chunks = [(track, chunk) for track in own for chunk in tracks.chunks_of(cache, track)]
    return _nearest(((_least_before(pair[1].min_place, pair[1].max_place, where), pair) for pair in chunks), measure)


def _from_point(cache: Cache, context: Context, axes: Axes, query: MomentQuery) -> tuple[Any, int | None]:
    own = tracks_named(cache, query.key or context.progress or "")
    own = [track for track in own if query.attempt in (None, track.attempt) and query.rank in (None, track.rank)]
    if (found := _reading_at(cache, own, axes, query.axis, query.x or 0, query.y)) is None:
        return None, None
    reading = found[1]
    index = _line_at_place(cache, int(tracks.places_of(reading[:, None].copy())[0])) if context.from_log else None
    return found, _line_at_time(cache, reading[TIME]) if index is None and np.isfinite(reading[TIME]) else index


def _from_line(cache: Cache, context: Context, axes: Axes, query: MomentQuery) -> tuple[Any, int | None]:
    index = None
    if query.file in context.sources and query.line:
        index = _line_at_place(cache, place(context.sources.index(query.file), query.line))
    if index is None and query.time is not None:
        index = _line_at_time(cache, query.time)
    if index is None:
        return None, None
    page = pages.page_holding(cache, index)
    time, where, _, attempt, _ = page.facts[index - page.first].tolist()
    own = tracks.all_tracks(cache, context.progress or "")
    found = _reading_before(cache, own, where) if context.from_log else None
    own = tracks.leading([track for track in own if track.attempt == attempt] or own)
    if found is None and math.isfinite(time) and axes.origin is not None:
        found = _reading_at(cache, own, axes, "relative", time - axes.origin, None)
    return found, index


def moment(cache: Cache, query: MomentQuery) -> dict[str, Any]:
    if query.x is None and query.time is None and not (query.file and query.line):
        raise UserError("Give a point (x), a line (file and line), or a time.")
    context, axes = context_of(cache), cache.get("axes", Axes) or Axes()
    found, index = (_from_line if query.x is None else _from_point)(cache, context, axes, query)
    answer: dict[str, Any] = {"x": None, "key": None, "index": index, "file": None, "line": None}
    if found:
        answer |= {"x": axes.moment(found[1][STEP], found[1][TIME]), "key": found[0].key}
    if index is not None:
        page = pages.page_holding(cache, index)
        source, line = source_and_line(int(page.facts["place"][index - page.first]))
        answer |= {"file": context.sources[source], "line": line}
    return answer
