"""A recorded run's history for the doctor, from the cache, in bounded memory."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable

import msgspec
import numpy as np

from stoker.record.events import AnyEvent
from stoker.record.history import Floats, History, Line, Series
from stoker.record.job_history import add_jobs
from stoker.record.keeper import LineKeeper
from stoker.record.loading import absorb, rank_of_line
from stoker.record.meaning import LOSS_KEY_SETTING, training_loss
from stoker.record.store import RunFolder
from stoker.web.cache import pages, tracks
from stoker.web.cache.database import Cache
from stoker.web.indexing.recorded import Progress

MAX_LOSS_READINGS = 500_000
MAX_OTHER_READINGS = 500_000  # of all other keys together
_LEAST_OF_A_KEY = 2000


def _thinned(readings: Floats, first: int, stride: int, ends: bool) -> Floats:
    if stride == 1:
        return readings
    values, kept = readings[tracks.VALUE], np.arange(first, first + readings.shape[1]) % stride == 0
    kept[[np.argmin(values), np.argmax(values)]] = True  # the first NaN, if there is one
    kept[-1] |= ends
    return readings[:, kept]


def _series(cache: Cache, own: list[tracks.Track], stride: int) -> Series:
    parts = [
        (
            track,
            _thinned(
                tracks.readings_of(cache, track, chunk), chunk.first, stride, chunk.first + chunk.length == track.length
            ),
        )
        for track in sorted(own, key=lambda track: (track.attempt, track.rank))
        for chunk in tracks.chunks_of(cache, track)
    ]
    readings, lengths = np.hstack([part for _, part in parts]), [part.shape[1] for _, part in parts]
    attempts, ranks = (
        np.repeat(column, lengths) if len(set(column)) > 1 else np.broadcast_to(column[0], sum(lengths))
        for column in ([track.attempt for track, _ in parts], [track.rank for track, _ in parts])
    )
    columns = (readings[row] for row in (tracks.VALUE, tracks.STEP, tracks.TIME))
    series = Series(*columns, attempts, ranks, tracks.places_of(readings))  # type: ignore[call-arg]
    return series if ranks.min() == ranks.max() else series[np.lexsort((series.times, series.attempts))]


def _add_series(cache: Cache, history: History) -> None:
    by_key = defaultdict(list)
    for track in tracks.all_tracks(cache):
        if not track.of_system:
            by_key[track.key].append(track)
    counts = {key: sum(track.length for track in own) for key, own in by_key.items()}
    loss = history.config.get(LOSS_KEY_SETTING) or training_loss(counts)
    share = max(_LEAST_OF_A_KEY, MAX_OTHER_READINGS // max(1, len(counts) - 1))
    strides = {key: math.ceil(count / (MAX_LOSS_READINGS if key == loss else share)) for key, count in counts.items()}
    history.series = {key: _series(cache, own, strides[key]) for key, own in by_key.items()}
    if (widest := max(strides.values(), default=1)) > 1:
        history.config = {LOSS_KEY_SETTING: loss} | history.config  # thinning must not change which key is densest
        history.skipped.append(
            f"all but one in {widest} readings of the longest curves. `stoker doctor` reads them all"
        )


def _add_lines(cache: Cache, history: History) -> None:
    keeper, alone = LineKeeper(), {attempt.number: len(attempt.lives) == 1 for attempt in history.attempts}
    for page in pages.notable_pages(cache):
        for row in np.flatnonzero(page.facts["flags"] & pages.NOTABLE).tolist():
            time, where, rank, attempt, _ = page.facts[row].tolist()
            text = page.lines[row].decode()
            speaker = rank_of_line(text, None if alone[attempt] else rank)
            keeper.add(Line(text, where, None if math.isnan(time) else time, speaker, attempt))
    history.lines = keeper.lines()
    history.skipped += keeper.losses()


def _quotes(history: History, places: Iterable[int]) -> dict[int, str]:
    """Evidence that is neither a line nor a note is a reading, which the report words by itself."""
    said = {line.place: line.text for line in history.lines} | {
        placed.place: placed.note.text for placed in history.notes
    }
    return {where: said[where].strip() for where in places if where in said}


def recalled(run: RunFolder, cache: Cache, progress: Progress) -> History:
    history = copy.deepcopy(progress).skeleton(run.info().id)
    history.quote = lambda places: _quotes(history, places)
    attempts, decode = {attempt.number: attempt for attempt in history.attempts}, msgspec.json.Decoder(AnyEvent).decode
    leaders = {number: min(attempt.lives, default=0) for number, attempt in attempts.items()}
    texts = "SELECT MAX(rowid) FROM events WHERE kind = 'media' GROUP BY key"  # the summary has each text's last
    query = f"SELECT attempt, rank, place, content FROM events WHERE kind != 'media' OR rowid IN ({texts})"
    for attempt, rank, where, content in cache.execute(query):
        absorb(history, attempts[attempt], decode(content), where, rank, rank == leaders[attempt])
    _add_series(cache, history)
    _add_lines(cache, history)
    add_jobs(history, run)
    return history
