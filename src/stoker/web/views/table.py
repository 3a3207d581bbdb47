"""A chart's readings as CSV: all of them, from every rank and attempt, not the reduced lines."""

import csv
import io
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stoker.common.safetext import spreadsheet_cell
from stoker.record.history import FIRST_DATED_TIME, NO_RANK
from stoker.web.axes import Axes
from stoker.web.cache import database, tracks
from stoker.web.views.curves import CurvesQuery

_HEADER = b"run,key,attempt,rank,step,time,value\r\n"


def _next_part(path: Path, run: str, track: tracks.Track, after: int, query: CurvesQuery) -> tuple[bytes, int]:
    """The cache is open for one chunk at a time, so that a slow download holds nothing up."""
    with database.opened(path) as cache:
        chunk, axes = tracks.chunks_of(cache, track, after)[0], cache.get("axes", Axes) or Axes()
        values, steps, times, _ = tracks.readings_of(cache, track, chunk)[:, after - chunk.first :]
    x = axes.along(query.axis, steps, times)
    rows = np.ones(len(x), bool) if query.low is None else x >= query.low
    rows &= True if query.high is None else x <= query.high
    names = (
        spreadsheet_cell(run),
        spreadsheet_cell(track.key),
        track.attempt,
        None if track.rank == NO_RANK else track.rank,
    )
    csv.writer(text := io.StringIO()).writerows(
        (*names, None if track.stepless else int(step), time if FIRST_DATED_TIME < time < math.inf else None, value)
        for step, time, value in zip(steps[rows].tolist(), times[rows].tolist(), values[rows].tolist(), strict=True)
    )
    return text.getvalue().encode(), chunk.first + chunk.length


def csv_parts(runs: list[tuple[str, Path, list[tracks.Track]]], query: CurvesQuery) -> Iterator[bytes]:
    yield _HEADER
    for run, path, own in runs:
        for track in own:
            after = 0
            while after < track.length:
                part, after = _next_part(path, run, track, after, query)
                yield part
