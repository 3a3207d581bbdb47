"""Read a run's folder into a history."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np

from stoker.common.units import counted
from stoker.record.events import (
    Config,
    Console,
    Event,
    Exit,
    Facts,
    File,
    Lineage,
    Media,
    Metrics,
    Note,
    Origin,
    Span,
    Start,
    System,
)
from stoker.record.files import EventReader
from stoker.record.history import NO_RANK, Attempt, History, Life, Line, PlacedNote, Series, place, source_and_line
from stoker.record.job_history import add_jobs
from stoker.record.keeper import LineKeeper, Notable
from stoker.record.liveness import State, attempt_state
from stoker.record.store import AttemptFolder, RunFolder

VANISHED = "its process vanished"
_RANK_TAG = re.compile(r"\[(?:rank|default)(\d{1,6})\]:")


def rank_of_line(text: str, otherwise: int | None) -> int | None:
    """A launcher's output holds the lines of many ranks, which PyTorch tags."""
    return int(tag[1]) if (tag := _RANK_TAG.match(text)) else otherwise


def origin_place(origin: Origin) -> int:
    return place(origin.source, origin.line, origin.piece)


class _Worded(msgspec.Struct):
    text: str


def _said(raw: bytes) -> str:
    """The words of a console line or a note. Any other event stands as it is."""
    try:
        return msgspec.json.decode(raw, type=_Worded).text.strip()
    except (msgspec.DecodeError, UnicodeDecodeError):
        return raw.decode(errors="replace").rstrip()


def _quote_events(run: RunFolder, sources: list[str], places: Iterable[int]) -> dict[int, str]:
    wanted, found = set(places), {}
    for source in {source_and_line(where)[0] for where in wanted}:
        with (run.path / sources[source]).open("rb") as file:
            for number, raw in enumerate(file, 1):
                if (where := place(source, number)) in wanted:
                    found[where] = _said(raw)
    return found


def _quote_origins(run: RunFolder, places: Iterable[int]) -> dict[int, str]:
    """Of a progress bar only the last redraw is stored, so that stands for the others."""
    wanted: dict[tuple[int, int], list[int]] = defaultdict(list)
    for where in places:
        wanted[source_and_line(where)].append(where)
    found: dict[int, str] = {}
    for attempt in run.attempts():
        for event in EventReader(attempt.console_file(0)).poll() if attempt.console_file(0).exists() else ():
            if isinstance(event, Console) and (origin := event.origin):
                for where in wanted.get((origin.source, origin.line), ()):
                    if where <= origin_place(origin):
                        found.setdefault(where, event.text)
    return found


def extend_times(attempt: Attempt, rank: int, first: float, last: float) -> None:
    for stretch in (attempt, attempt.lives.setdefault(rank, Life())):
        stretch.start = first if stretch.start is None else min(stretch.start, first)
        stretch.end = last if stretch.end is None else max(stretch.end, last)


def settle_outcome(attempt: Attempt, folder: AttemptFolder) -> State:
    state, idle = attempt_state(folder)
    attempt.outcome = "running" if state == "hung" else "interrupted" if state == "dead" else state
    attempt.hung_s = idle or None
    if attempt.reason in ("", VANISHED):
        attempt.reason = VANISHED if state == "dead" else ""
    return state


def absorb(history: History, attempt: Attempt, event: Event, where: int, rank: int, leads: bool) -> None:
    """Any event but readings and console lines. The lowest rank `leads`."""
    match event:
        case Span():
            attempt.lives.setdefault(rank, Life()).spans.append(event)
            if leads:
                attempt.spans.append(event)
        case Note():
            history.notes.append(PlacedNote(event, where, rank, attempt.number))
        case Config() if leads or not history.from_log:
            history.config |= event.values if leads else event.values | history.config
        case Facts() if leads or event.topic != "environment":
            history.facts.setdefault(event.topic, {}).update(event.values)
        case Media() | File() | Lineage():
            history.attachments.append(event)
        case Exit():
            attempt.lives.setdefault(rank, Life()).outcome = event.outcome
            if event.outcome != "finished" and not attempt.status:
                attempt.reason, attempt.status = event.reason or attempt.reason, event.status


class _Loader:
    def __init__(self, run: RunFolder, notable: Notable, timed_ranks: int) -> None:
        self.run, self.notable, self.timed_ranks, self.keeper = run, notable, timed_ranks, LineKeeper()
        info = run.info()
        self.history = history = History(info.id, list(info.sources), from_log=bool(info.sources))
        history.quote = lambda places: (
            _quote_origins(run, places) if history.from_log else _quote_events(run, history.sources, places)
        )
        self.moments = array("d")  # step and time of each metrics event
        self.wheres = array("q")  # and its attempt, rank and place
        self.alone = True
        self.readings: dict[tuple[bool, str], array[float]] = defaultdict(lambda: array("d"))  # pairs of row and value

    def read(self, file: Path, attempt: Attempt, file_rank: int, position: int) -> None:
        history, reader, source = self.history, EventReader(file), len(self.history.sources)
        name = str(file.relative_to(self.run.path))
        if not history.from_log:
            history.sources.append(name)
        first, last = math.inf, -math.inf
        for event in reader.poll():
            if event.time is not None and (not history.from_log or isinstance(event, Start | Exit)):
                first, last = min(first, event.time), max(last, event.time)
            origin = event.origin if isinstance(event, Metrics | Console) else None
            where, rank = (origin_place(origin), origin.rank) if origin else (place(source, reader.line), file_rank)
            match event:
                case Metrics() | System():
                    row = len(self.moments) // 2
                    self.moments.extend(math.nan if part is None else part for part in (event.step, event.time))
                    self.wheres.extend((attempt.number, NO_RANK if rank is None else rank, where))
                    for key, value in event.values.items():
                        self.readings[isinstance(event, System), key].extend((row, float(value)))
                case Console() if not event.sample and self.notable(event.text):
                    speaker = rank if origin else rank_of_line(event.text, None if self.alone else rank)
                    self.keeper.add(Line(event.text, where, event.time, speaker, attempt.number))
                case _ if position < self.timed_ranks or not isinstance(event, Span):
                    absorb(history, attempt, event, where, file_rank, leads=position == 0)
        if first <= last:
            extend_times(attempt, file_rank, first, last)
        if reader.damaged:
            history.skipped.append(f"{counted(reader.damaged, 'damaged line')} in {name}")

    def series(self, pairs: "array[float]") -> Series:
        row, values = np.frombuffer(pairs).reshape(-1, 2).T
        rows = row.astype(np.int64)
        steps, times = np.frombuffer(self.moments).reshape(-1, 2)[rows].T.copy()
        series = Series(
            values.copy(), steps, times, *np.frombuffer(self.wheres, np.int64).reshape(-1, 3)[rows].T.copy()
        )
        if self.history.from_log:  # of two readings of one line, the later import saw more of it
            series = series[len(series) - 1 - np.unique(series.places[::-1], return_index=True)[1]]
            return series[np.argsort(series.attempts, kind="stable")].across_files()
        return (
            series if series.ranks.min() == series.ranks.max() else series[np.lexsort((series.times, series.attempts))]
        )

    def load(self) -> History:
        history = self.history
        for folder in self.run.attempts():
            settle_outcome(attempt := Attempt(folder.number), folder)
            self.alone = len(folder.ranks()) == 1
            history.attempts.append(attempt)
            for index, rank in enumerate(folder.ranks()):
                for file in (folder.events_file(rank), folder.console_file(rank)):
                    if file.exists():
                        self.read(file, attempt, rank, index)
        for (of_system, key), pairs in self.readings.items():
            (history.system if of_system else history.series)[key] = self.series(pairs)
        history.lines = self.keeper.lines()
        history.skipped += self.keeper.losses()
        add_jobs(history, self.run)
        return history


def load_run(run: RunFolder, notable: Notable = lambda text: True, timed_ranks: int = 1) -> History:
    """`notable` picks the console lines to hold. Spans are held for the lowest `timed_ranks` ranks."""
    return _Loader(run, notable, timed_ranks).load()
