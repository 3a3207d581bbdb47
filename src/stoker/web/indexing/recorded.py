"""Bring a recorded run's cache up to date a slice at a time, reading only what has been appended."""

import heapq
import itertools
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stoker.common.units import counted
from stoker.doctor.timeline import MAX_RANKS
from stoker.record.events import AnyEvent, Config, Console, Exit, Facts, Heartbeat, Media, Metrics, Span, Start, System
from stoker.record.files import EventReader
from stoker.record.history import Attempt, History, place
from stoker.record.liveness import run_state
from stoker.record.loading import absorb, extend_times, rank_of_line, settle_outcome
from stoker.record.store import AttemptFolder, RunFolder
from stoker.record.submission import current_stage
from stoker.web.cache import pages, tracks
from stoker.web.cache.database import Cache
from stoker.web.indexing.readings import METRICS_LINE, Readings

FIRST_SLICE_BYTES = 1 << 19  # small, so that a chart shows at once
SLICE_BYTES = 8 << 20
_BLOCK_BYTES = 1 << 20
_PROBE_BYTES = 256


class Position(msgspec.Struct):
    """How far a file has been read."""

    source: int
    offset: int = 0
    line: int = 0
    damaged: int = 0
    probe: int = 0  # a checksum of the bytes before the offset, which tells a grown file from a replaced one


class Progress(msgspec.Struct):
    files: dict[str, Position] = {}
    attempts: list[Attempt] = []  # without their spans
    config: dict[str, Any] = {}
    facts: dict[str, dict[str, Any]] = {}
    state: str = "unknown"

    def skeleton(self, name: str) -> History:
        """It shares its attempts, config and facts with this."""
        damaged = [f"{counted(at.damaged, 'damaged line')} in {file}" for file, at in self.files.items() if at.damaged]
        return History(
            name, list(self.files), attempts=self.attempts, config=self.config, facts=self.facts, skipped=damaged
        )


def _probe(file: Path, offset: int) -> int:
    with file.open("rb") as stream:
        stream.seek(max(0, offset - _PROBE_BYTES))
        return zlib.crc32(stream.read(min(offset, _PROBE_BYTES)))


def only_grew(run: RunFolder, progress: Progress) -> bool:
    try:
        return all(_probe(run.path / name, at.offset) == at.probe for name, at in progress.files.items())
    except FileNotFoundError:
        return False


def _events(reader: EventReader, readings: Readings, stop: int) -> Iterator[tuple[int, AnyEvent]]:
    """With their line numbers, up to the offset `stop`. Those that `readings` can take in bulk go there instead."""
    size = _BLOCK_BYTES // (1 if readings.knows_keys else 16)  # or the first is read one by one, to learn them
    while reader.offset < stop:
        first, lines, size = reader.line + 1, reader.take_lines(size), _BLOCK_BYTES
        if not lines:
            if (event := next(reader.poll(), None)) is None:
                return
            yield reader.line, event
        numbers = [number for number, line in enumerate(lines, first) if line.startswith(METRICS_LINE)]
        bulk = readings.add_all([lines[number - first] for number in numbers], numbers)
        for number, line in enumerate(lines, first) if not bulk or len(numbers) < len(lines) else ():
            if not (bulk and line.startswith(METRICS_LINE)) and (event := reader.decoded(line)):
                yield number, event


class Slice:
    def __init__(self, run: RunFolder, cache: Cache, progress: Progress) -> None:
        self._run, self._cache, self._progress = run, cache, progress
        self._history = progress.skeleton("")
        self._budget = SLICE_BYTES if progress.files else FIRST_SLICE_BYTES
        self._keys = [key for (key,) in cache.execute("SELECT DISTINCT key FROM tracks WHERE NOT of_system")]
        self.unread = self.size = 0  # bytes

    def read(self) -> None:
        """Attempts are read in order, and an attempt's readings before its console."""
        known = {attempt.number: attempt for attempt in self._progress.attempts}
        folders = self._run.attempts()
        for folder in folders:
            if (attempt := known.get(folder.number)) is None:
                self._progress.attempts.append(attempt := Attempt(folder.number))
            ranks, budget = folder.ranks(), self._budget
            for position, rank in enumerate(ranks):
                self._read_events(folder.events_file(rank), attempt, rank, position)
            self._read_consoles(folder, attempt, [rank for rank in ranks if folder.console_file(rank).exists()])
            if budget != self._budget or attempt.outcome in ("unknown", "running") or folder is folders[-1]:
                self._progress.state = settle_outcome(attempt, folder)
        if current_stage(self._run):  # its job knows more than its ranks do
            self._progress.state = run_state(self._run)
        self._progress.config = self._history.config

    def _reader(self, file: Path) -> tuple[EventReader, Position]:
        files = self._progress.files
        at = files.setdefault(f"{file.parent.name}/{file.name}", Position(len(files)))
        reader = EventReader(file, at.offset)
        reader.line, reader.damaged = at.line, at.damaged
        return reader, at

    def _advance(self, file: Path, at: Position, reached: tuple[int, int, int], exhausted: bool) -> None:
        if reached[0] != at.offset:
            self._budget -= reached[0] - at.offset
            at.offset, at.line, at.damaged = reached
            at.probe = _probe(file, at.offset)
        self.size += (size := file.stat().st_size)
        self.unread += 0 if exhausted else max(0, size - at.offset)

    def _read_events(self, file: Path, attempt: Attempt, rank: int, position: int) -> None:
        reader, at = self._reader(file)
        readings, others, times = Readings(at.source, self._keys), [], []
        stop = at.offset + self._budget
        for line, event in _events(reader, readings, stop):
            times.append(event.time)
            if isinstance(event, Metrics | System):
                readings.add(event, line)
            elif isinstance(event, Config | Facts | Exit):
                absorb(self._history, attempt, event, 0, rank, leads=position == 0)
            elif not isinstance(event, Start | Heartbeat) and (position < MAX_RANKS or not isinstance(event, Span)):
                key = event.key if isinstance(event, Media) else None
                about = (event.__struct_config__.tag, key, attempt.number, rank, place(at.source, line))
                others.append((*about, msgspec.json.encode(event)))
        for name, stacked in readings.by_key():
            times += [float(bound.reduce(stacked[tracks.TIME])) for bound in (np.fmin, np.fmax)]
            tracks.append(self._cache, (*name, attempt.number, rank), stacked)
        self._cache.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", others)
        if timed := [time for time in times if time is not None and math.isfinite(time)]:
            extend_times(attempt, rank, min(timed), max(timed))
        self._advance(file, at, (reader.offset, reader.line, reader.damaged), reader.offset < stop)

    def _read_consoles(self, folder: AttemptFolder, attempt: Attempt, ranks: list[int]) -> None:
        """Merged by time. What the merge has read but not reached is read again in the next slice."""
        opened = {rank: self._reader(folder.console_file(rank)) for rank in ranks}
        reached = {rank: (at.offset, at.line, at.damaged) for rank, (_, at) in opened.items()}

        def stamped(rank: int) -> Iterator[tuple[float, int, tuple[int, int, int], Any]]:
            reader, time = opened[rank][0], 0.0
            while part := [
                (time := event.time or time, rank, (reader.offset, reader.line, reader.damaged), event)
                for event in itertools.islice(reader.poll(), max(20, 2000 // len(ranks)))
            ]:
                yield from part
            yield time, rank, (reader.offset, reader.line, reader.damaged), None

        entries: list[pages.Entry] = []
        left, latest = self._budget, {}
        sources = {rank: place(at.source, 0) for rank, (_, at) in opened.items()}
        for time, rank, now, event in heapq.merge(*map(stamped, ranks)) if left > 0 else ():
            left -= now[0] - reached[rank][0]
            reached[rank], latest[rank] = now, time
            if type(event) is Console:
                speaker = rank_of_line(event.text, rank) if event.text.startswith("[") else rank
                flags = (event.stream == "stderr") * pages.STDERR | event.sample * pages.SAMPLE
                facts = (event.time or math.nan, sources[rank] | now[1] << 20, speaker or 0, attempt.number, flags)
                entries.append((facts, event.text))
            if left <= 0:
                break
        pages.append(self._cache, entries, for_the_doctor=True)
        for rank, (reader, at) in opened.items():
            if time := latest.get(rank, 0):
                extend_times(attempt, rank, time, time)
            self._advance(reader.path, at, reached[rank], left > 0)
