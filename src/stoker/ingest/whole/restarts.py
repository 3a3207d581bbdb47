"""Find where one attempt ends and the next begins, and when each did."""

from itertools import pairwise

import numpy as np

from stoker.ingest.sheet import Scan
from stoker.ingest.whole.track import Track
from stoker.record.history import Attempt, Floats, Ints

MAX_ATTEMPTS = 1000  # a count that falls more often than this is an inner loop's
_HOUR, _DAY = 3600, 86400


def first_rows(track: Track, resumes: Ints) -> list[int]:
    """The rows of the main track with which later attempts begin."""
    ranks = track["rank"]
    rows = np.flatnonzero(~np.isnan(track["order"]) & ((ranks == ranks[0]) | np.isnan(ranks[0])))
    if len(rows) < 2:
        return []
    order = track["order"] if len(rows) == len(track) else track["order"][rows]
    falls = np.flatnonzero(order[1:] < order[:-1]) + 1
    # Ranks without a label overtake each other, so with several rows a step a fall counts only if it lasts.
    rows_a_step = round(len(order) / len(np.unique(order))) if len(falls) else 1
    if rows_a_step > 1 and np.mean(order[1:] == order[:-1]) > 0.2:
        falls = falls[order[np.minimum(falls + 2 * rows_a_step, len(order) - 1)] < order[falls - 1]]
    resumed = np.unique(np.searchsorted(track.places[rows], resumes))
    resumed = resumed[(resumed > 0) & (resumed < len(rows))]
    if len(resumed) > max(3, len(rows) / 4):  # such as a model that is loaded again for each evaluation
        resumed = resumed[:0]
    found = np.union1d(falls, resumed)
    return [] if len(found) > MAX_ATTEMPTS else [int(row) for row in rows[found]]


def _believable(time: float, reading: float, direction: int, slack: float) -> float:
    """A stamp before the first reading or after the last, unless it is of another clock or another time zone."""
    if np.isnan(reading) or abs(time - reading) > 1e7:
        return time
    distance = (time - reading) * direction
    if not 0 <= distance < 2 * _DAY:
        return reading
    return reading + direction * (distance % _HOUR) if distance > _HOUR and distance % _HOUR < slack else time


def attempts_of(scan: Scan, track: Track | None, rows: list[int]) -> tuple[list[Attempt], Ints]:
    """The attempts, and the place at which each later one begins."""
    times: Floats = np.full(1, np.nan) if track is None else track["time"]
    starts, ends, boundaries = [scan.first_time], [], []
    for row in rows:
        assert track is not None
        after, before = int(track.places[row - 1]), int(track.places[row])
        gaps = [gap for gap in scan.gaps if after < gap[0] <= before]
        resumes = [where for where in scan.resumes if after < where <= before]
        where, end, start = max(
            gaps, key=lambda gap: gap[2] - gap[1], default=(min(resumes, default=before), np.nan, np.nan)
        )
        boundaries.append(where)
        ends.append(end)
        starts.append(start)
    stamped_only_at_first = (
        track is not None and not track.structured and scan.last_stamp < track.places[len(track) // 2]
    )
    ends.append(np.nan if stamped_only_at_first else scan.last_time)
    attempts = []
    spans = pairwise([0, *rows, len(times)])
    for number, ((first, last), start, end) in enumerate(zip(spans, starts, ends, strict=True), 1):
        own = times[first:last][np.isfinite(times[first:last])]
        earliest, latest = (own[0], own.max()) if len(own) else (np.nan, np.nan)
        slack = 120 + (np.median(np.diff(own[-50:])) if len(own) > 1 else 0)
        start, end = _believable(start, earliest, -1, 120), _believable(end, latest, 1, slack)
        known = start <= end
        attempts.append(Attempt(number, float(start) if known else None, float(end) if known else None))
    return attempts, np.array(boundaries, np.int64)
