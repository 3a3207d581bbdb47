"""Read a run's folder into a history."""

import itertools
import math
from array import array
from collections import defaultdict
from pathlib import Path

import numpy as np

from stoker.common.units import counted
from stoker.record.events import Config, Console, Exit, Metrics, Note, Span
from stoker.record.files import EventReader
from stoker.record.history import Attempt, History, Line, PlacedNote, Series, place, source_and_line
from stoker.record.liveness import attempt_state
from stoker.record.store import RunFolder


class _Loader:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.history = History(run.info().id, quote=self.quote)
        self.rows = array("d")  # step, time, attempt, rank and place of each metrics event
        self.readings: dict[str, array[float]] = defaultdict(lambda: array("d"))  # pairs of row and value

    def quote(self, where: int) -> str:
        source, line = source_and_line(where)
        with (self.run.path / self.history.sources[source]).open("rb") as file:
            return next(itertools.islice(file, line - 1, None), b"").decode(errors="replace").rstrip()

    def read(self, file: Path, attempt: Attempt, rank: int, leads: bool) -> None:
        history, reader, source = self.history, EventReader(file), len(self.history.sources)
        history.sources.append(str(file.relative_to(self.run.path)))
        earliest, latest = math.inf, -math.inf
        for event in reader.poll():
            earliest, latest = min(earliest, event.time), max(latest, event.time)
            where = place(source, reader.line)
            match event:
                case Metrics():
                    row = len(self.rows) // 5
                    step = math.nan if event.step is None else event.step
                    self.rows.extend((step, event.time, attempt.number, rank, where))
                    for key, value in event.values.items():
                        self.readings[key].extend((row, float(value)))
                case Span() if leads:
                    attempt.spans.append(event)
                case Console():
                    history.lines.append(Line(event.text, where, event.time, rank, attempt.number))
                case Note():
                    history.notes.append(PlacedNote(event, where, rank, attempt.number))
                case Config() if leads:
                    history.config.update(event.values)
                case Exit():
                    attempt.reason = attempt.reason or event.reason
        if earliest <= latest:
            attempt.start = earliest if attempt.start is None else min(attempt.start, earliest)
            attempt.end = latest if attempt.end is None else max(attempt.end, latest)
        if reader.damaged:
            history.skipped.append(f"{counted(reader.damaged, 'damaged line')} in {history.sources[source]}")

    def load(self) -> History:
        for folder in self.run.attempts():
            attempt = Attempt(folder.number, outcome=attempt_state(folder))
            self.history.attempts.append(attempt)
            for index, rank in enumerate(folder.ranks()):
                for file in (folder.events_file(rank), folder.console_file(rank)):
                    if file.exists():
                        self.read(file, attempt, rank, leads=index == 0)
        rows = np.frombuffer(self.rows).reshape(-1, 5)
        for key, pairs in self.readings.items():
            row, values = np.frombuffer(pairs).reshape(-1, 2).T
            steps, times, *whole = rows[row.astype(np.int64)].T.copy()
            series = Series(values.copy(), steps, times, *(column.astype(np.int64) for column in whole))
            if series.ranks.min() != series.ranks.max():
                series = series[np.lexsort((series.times, series.attempts))]
            self.history.series[key] = series
        return self.history


def load_run(run: RunFolder) -> History:
    return _Loader(run).load()
