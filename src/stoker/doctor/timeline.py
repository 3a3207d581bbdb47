"""The time ledger laid out along the clock: a lane for each attempt and rank."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stoker.doctor.case import Case, of_one_rank
from stoker.doctor.ledger import CATEGORIES
from stoker.doctor.pauses import find_pauses
from stoker.record.events import Category, Outcome, Span
from stoker.record.history import NO_RANK, Attempt, Floats, Life, Series

MAX_RANKS = 32  # lanes of one attempt
MAX_ATTEMPTS = 50
_BINS = 240
_WORK = ("steps", "data", "eval")

Stretches = dict[Category, list[tuple[float, float]]]
Redone = tuple[float, float]  # the first and last step that a later attempt replaces


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    shares: dict[Category, float]  # they sum to 1


@dataclass(frozen=True)
class Lane:
    attempt: int
    rank: int | None
    outcome: str
    segments: list[Segment]


@dataclass(frozen=True)
class Timeline:
    origin: float  # the clock at second 0
    total_s: float
    lanes: list[Lane]
    left_out: int  # lanes past the limits


def _covered(stretches: list[tuple[float, float]], edges: Floats) -> Floats:
    """The seconds that the stretches cover between each two edges."""
    starts, ends = np.sort(np.array(stretches) - edges[0], axis=0).T

    def passed(moments: Floats) -> Floats:
        count = np.searchsorted(moments, edges - edges[0])
        seconds: Floats = count * (edges - edges[0]) - np.append(0, np.cumsum(moments))[count]
        return seconds

    return np.diff(passed(starts) - passed(ends))


def _segments(stretches: Stretches, start: float, end: float, grid: Floats) -> Iterator[Segment]:
    """Categories alternate faster than any screen shows, so each stretch of the grid gives their shares."""
    edges = np.unique([start, *grid[(grid > start) & (grid < end)], end])
    seconds = np.zeros((len(CATEGORIES), len(edges) - 1))
    for category, own in stretches.items():
        seconds[CATEGORIES.index(category)] = _covered(own, edges) if own else 0
    seconds[CATEGORIES.index("other")] += np.maximum(0, np.diff(edges) - seconds.sum(0))
    shares = np.round(seconds / seconds.sum(0), 2).T
    changes = [0, *(np.flatnonzero((shares[1:] != shares[:-1]).any(1)) + 1).tolist()] if len(shares) else []
    for first, after in zip(changes, [*changes[1:], len(shares)], strict=False):
        named = {category: float(share) for category, share in zip(CATEGORIES, shares[first], strict=True) if share > 0}
        yield Segment(float(edges[first] - grid[0]), float(edges[after] - grid[0]), named)


def _of_spans(spans: list[Span], resumed_at: float) -> Stretches:
    stretches: Stretches = defaultdict(list)
    for span in spans:
        lost = span.step is not None and span.step > resumed_at and span.category in _WORK
        if span.time is not None and span.seconds > 0:
            stretches["redone" if lost else span.category].append((span.time - span.seconds, span.time))
    return stretches


def _of_readings(case: Case, clock: Series, life: Life, redone: Redone) -> Stretches:
    """Between two readings there were steps, but for the pauses and spans that are known."""
    stretches = _of_spans(life.spans, np.inf)
    begins, ends = clock.values[:-1].copy(), clock.values[1:]
    if not life.spans and (pauses := find_pauses(case)):
        row_of_step = {step: row for row, step in enumerate(clock.steps[1:].tolist())}
        own = np.isin(pauses.places, case.pace.series.places[case.pace.series.attempts == clock.attempts[0]])  # type: ignore[union-attr]
        for index in np.flatnonzero(own).tolist():
            if (row := row_of_step.get(pauses.steps[index])) is not None:
                resumes = min(ends[row], begins[row] + pauses.seconds[index])
                stretches[pauses.categories[index]].append((begins[row], resumes))
                begins[row] = resumes
    elif named := [stretch for own in stretches.values() for stretch in own]:
        begins += np.minimum(_covered(named, clock.values), ends - begins)
    lost = (clock.steps[1:] >= redone[0]) & (clock.steps[1:] <= redone[1])
    for category, rows in zip(("steps", "redone"), (~lost, lost), strict=True):
        kept = rows & (ends > begins)
        joined = kept[1:] & kept[:-1] & (begins[1:] == ends[:-1])
        first, last = kept & ~np.append(False, joined)[: len(kept)], kept & ~np.append(joined, False)[: len(kept)]
        stretches[category] += zip(begins[first].tolist(), ends[last].tolist(), strict=True)  # type: ignore[index]
    if life.start is not None:
        first_steps = float(np.median(np.diff(clock.values))) if len(clock) > 1 else 0
        began = max(life.start, clock.values[0] - first_steps)
        stretches["startup"].append((life.start, began))
        stretches["steps"].append((began, clock.values[0]))
    return stretches


def _clock(case: Case) -> Series | None:
    """Seconds at the readings of every rank. Without stamps, the logged step times are added up."""
    progress = case.history.series.get(case.roles["train_loss"] or "") or case.progress
    if progress is not None and (timed := np.isfinite(progress.times)).sum() > 1:
        return replace(progress, values=progress.times)[timed]
    if case.clock is not None:
        return case.clock[np.isfinite(case.clock.values)]
    if (pace := case.pace) is None:
        return None
    # One step's time stands for its stretch, but a pause within that step happened only once.
    series, paused = pace.series, np.zeros(len(pace.series))
    if pauses := find_pauses(case):
        _, rows, own = np.intersect1d(series.places, pauses.places, return_indices=True)
        paused[rows] = pauses.seconds[own]
    each = series.values - paused if case.role("between_steps") is None else series.values
    return replace(series, values=np.nancumsum(each * np.nan_to_num(pace.strides, nan=1) + paused))


def _lives(case: Case, attempt: Attempt, clock: Series | None) -> dict[int, Life]:
    if not case.history.from_log:
        return attempt.lives
    if clock is None or not len(clock):
        return {NO_RANK: Life(attempt.start, attempt.end)}
    # A log's start and end count only if they are of the same clock as its readings.
    first, last = float(clock.values.min()), float(clock.values.max())
    start = attempt.start if attempt.start is not None and 0 <= first - attempt.start < 2e5 else first
    end = attempt.end if attempt.end is not None and 0 <= attempt.end - last < 2e5 else last
    return {rank: Life(start, end) for rank in np.unique(clock.ranks).tolist()}


def _redone(case: Case) -> dict[int, Redone]:
    """By attempt, as the ledger counts it."""
    found, resumed_at, reached = {}, np.inf, -np.inf
    progress = of_one_rank(case.progress) if case.progress is not None else None
    for attempt in reversed(case.history.attempts):
        found[attempt.number] = resumed_at, np.inf
        if case.timed_itself:
            resumed_at = min([resumed_at, *(span.step for span in attempt.spans if span.step is not None)])
        elif progress is not None and len(steps := progress.steps[progress.attempts == attempt.number]):
            if resumed_at <= steps[0]:  # what began afresh may be another run, which need not go as far
                found[attempt.number] = resumed_at, reached
            resumed_at, reached = np.fmin.reduce(steps, initial=resumed_at), np.fmax(reached, steps[-1])
    return found


def _add_waits(stretches: Stretches, queued: list[tuple[float, float]], since: float, start: float, end: float) -> None:
    """What precedes a rank's start is `down`, but for its time in a queue."""
    for begin, stop in (wait for wait in queued if wait[1] > since and wait[0] < end):
        stretches["down"].append((min(since, start), min(max(begin, since), start)))
        stretches["queued"].append((max(begin, since), since := min(stop, end)))
    stretches["down"].append((min(since, start), start))


def timeline(case: Case, ending: Outcome) -> Timeline | None:
    """`ending` is the verdict on the last attempt."""
    clock, redone = None if case.timed_itself else _clock(case), _redone(case)
    planned: list[tuple[Lane, Stretches, float, float]] = []
    ended, left_out = None, 0
    for attempt in case.history.attempts[-MAX_ATTEMPTS:]:
        part = clock[clock.attempts == attempt.number] if clock is not None else None
        lives, ends = sorted(_lives(case, attempt, part).items()), []
        left_out += len(lives[MAX_RANKS:])
        for rank, life in lives[:MAX_RANKS]:
            if life.start is None or life.end is None or not 0 < life.end - life.start < 1e9:
                continue
            if ended is not None and abs(life.start - ended) > 1e7:  # another clock, which cannot share the axis
                left_out, planned, ended = left_out + len(planned), [], None
            own = part[part.ranks == rank] if part is not None else None
            if own:
                own = replace(own, values=np.maximum.accumulate(own.values))
                stretches = _of_readings(case, own, life, redone[attempt.number])
            else:
                stretches = _of_spans(life.spans, redone[attempt.number][0])
            since = (
                min(life.start, case.queued[0][0] if case.queued else life.start)
                if ended is None
                else min(ended, life.start)
            )
            _add_waits(stretches, case.queued, since, life.start, life.end)
            outcome = ending if attempt.number == case.last_attempt else attempt.outcome
            outcome = outcome if life.outcome == "unknown" else life.outcome
            planned.append(
                (
                    Lane(attempt.number, None if rank == NO_RANK or len(lives) == 1 else rank, outcome, []),
                    stretches,
                    since,
                    life.end,
                )
            )
            ends.append(life.end)
        ended = max(ends, default=ended)
    if not planned:
        return None
    grid = np.linspace(min(start for *_, start, _ in planned), max(end for *_, end in planned), _BINS + 1)
    lanes = [replace(lane, segments=list(_segments(own, start, end, grid))) for lane, own, start, end in planned]
    left_out += len(case.history.attempts[:-MAX_ATTEMPTS])
    return Timeline(float(grid[0]), float(grid[-1] - grid[0]), lanes, left_out)
