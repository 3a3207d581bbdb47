"""Put a job's logs into the store. Doing it again adds only what is new."""

import itertools
import math
import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import msgspec

from stoker import __version__
from stoker.common.safetext import strict, strict_number
from stoker.ingest.jobs import Job
from stoker.ingest.naming import COMMON_NAMES
from stoker.ingest.options import Options
from stoker.ingest.reading import Reading, read_job
from stoker.record import queueing, scripts
from stoker.record.events import FORMAT, Config, Console, Event, Exit, Facts, File, Metrics, Origin, Outcome, Start
from stoker.record.files import EventReader, append_events, last_events, write_atomically
from stoker.record.history import MAX_PIECE, NO_RANK, History, Line, in_order, place, source_and_line
from stoker.record.loading import origin_place
from stoker.record.store import RunFolder, RunInfo, Store, folder_name

_PROBES = 20  # stored events that are compared with the log, to tell a grown file from another file


@dataclass(frozen=True)
class Labels:
    project: str
    id: str | None = None
    group: str | None = None
    name: str | None = None
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Imported:
    id: str
    project: str
    path: str
    outcome: Outcome
    new_readings: int
    new_lines: int
    skipped: list[str]


class _Spool:
    """The log's lines, kept on disk until the attempt of each is known."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._encode = file, msgspec.json.Encoder().encode

    def add(self, line: Line, sample: bool) -> None:
        self._file.write(
            self._encode((line._replace(text=line.text.encode(errors="replace").decode()), sample)) + b"\n"
        )

    def __iter__(self) -> Iterator[tuple[Line, bool]]:
        self._file.seek(0)
        return map(msgspec.json.Decoder(tuple[Line, bool]).decode, self._file)


def _origin(where: int, rank: int | None, stored_index: list[int]) -> Origin:
    source, line = source_and_line(where)
    return Origin(stored_index[source], line, where & MAX_PIECE, rank)


def _metrics(history: History, stored_index: list[int]) -> Iterator[tuple[int, Metrics]]:
    """With its attempt, one event for each line that has readings."""
    rows = (
        ((attempt, where, int(step) if abs(step) < 1e18 else None), time, rank, key, value)
        for key, value, step, time, attempt, rank, where in in_order(history.series)
    )
    for (attempt, where, step), group in itertools.groupby(rows, lambda row: row[0]):
        same = list(group)
        time, rank = same[0][1:3]
        values: dict[str, Any] = {key: strict_number(value) for *_, key, value in same}
        origin = _origin(where, None if rank == NO_RANK else rank, stored_index)
        yield attempt, Metrics(time if math.isfinite(time) else None, values, step, origin)


def _stored(run: RunFolder) -> Iterator[Metrics | Console]:
    for attempt in run.attempts():
        for file in filter(Path.exists, (attempt.console_file(0), attempt.events_file(0))):
            yield from (event for event in EventReader(file).poll() if isinstance(event, Metrics | Console))


def _source_names(job: Job, history: History) -> list[str]:
    """Relative to the job's folder, so that moving the folder changes nothing."""
    return [Path(name).absolute().relative_to(job.folder).as_posix() for name in history.sources]


def _continues(run: RunFolder, names: list[str], reading: Reading) -> bool:
    """Whether the run was imported from an earlier state of the same files."""
    stored, history = run.info().sources, reading.history
    if not set(stored) & set(names):
        return False
    first: dict[type, list[Metrics | Console]] = {Metrics: [], Console: []}
    last: dict[type, deque[Metrics | Console]] = {kind: deque(maxlen=_PROBES) for kind in first}
    for event in _stored(run):
        if event.origin and stored[event.origin.source] in names:
            (first if len(first[type(event)]) < _PROBES else last)[type(event)].append(event)

    def where(event: Metrics | Console) -> int:
        assert event.origin
        return origin_place(msgspec.structs.replace(event.origin, source=names.index(stored[event.origin.source])))

    def still_there(event: Metrics | Console) -> bool:
        if isinstance(event, Console):
            return texts.get(where(event), "").startswith(event.text.strip())
        found = {
            strict_number(float(v)) for one in history.series.values() for v in one.values[one.places == where(event)]
        }
        return found >= set(event.values.values())

    texts = history.quote(map(where, (*first[Console], *last[Console])))
    probes = filter(None, (*first.values(), *last.values()))
    return all(sum(not still_there(event) for event in events) <= max(1, len(events) // 4) for events in probes)


def _run_for(store: Store, job: Job, labels: Labels, names: list[str], reading: Reading) -> RunFolder:
    path = Path(job.name)
    plain = path.name.partition(".")[0] in COMMON_NAMES
    base = (
        labels.id
        or (job.folder.name if plain and not job.name.startswith("<") else path.name.partition(".")[0].strip("<>"))
        or "run"
    )
    for copy in itertools.count(1):
        run_id = base if copy == 1 else f"{base}-{copy}"
        run = store.folder(labels.project, run_id)
        if not (run.path / "run.json").exists():
            return store.open_run(
                RunInfo(run_id, labels.project, labels.group, labels.name or job.name, list(labels.tags), sources=names)
            )
        if _continues(run, names, reading):
            info = run.info()
            if added := [name for name in names if name not in info.sources]:
                run.write_info(msgspec.structs.replace(info, sources=info.sources + added))
            return run
    raise AssertionError


def _append(run: RunFolder, history: History, events: Iterable[tuple[int, Event]], console: bool = False) -> None:
    for number, group in itertools.groupby(events, lambda pair: pair[0]):
        folder = run.attempt(number)
        file = folder.console_file(0) if console else folder.events_file(0)
        folder.path.mkdir(exist_ok=True)
        opening = [] if file.exists() else [Start(history.attempts[number - 1].start, FORMAT, "", 0, [], __version__)]
        append_events(file, itertools.chain(opening, (event for _, event in group)))


def _findings(run: RunFolder, reading: Reading, stored_index: list[int]) -> Iterator[Event]:
    """Scripts, jobs and files that the run does not have yet. A recording's files are written as it goes."""

    def stored(where: int) -> int:
        return where + place(stored_index[source := source_and_line(where)[0]] - source, 0)

    facts, file = reading.history.facts, run.attempt(1).events_file(0)
    found = {
        scripts.TOPIC: {
            name: msgspec.structs.replace(one, place=stored(one.place))
            for name, one in scripts.scripts_in(facts).items()
        },
        queueing.TOPIC: {
            name: msgspec.structs.replace(one, places=list(map(stored, one.places)))
            for name, one in queueing.jobs_in(facts).items()
        },
    }
    earlier = EventReader(file).poll() if facts and file.exists() else ()
    known: dict[str, Any] = {event.topic: event.values for event in earlier if isinstance(event, Facts)}
    for topic in facts:
        if (values := msgspec.to_builtins(found[topic])) != known.get(topic):
            yield Facts(None, topic, values)  # type: ignore[arg-type]
    for name, text in (item for part, _ in reading.parts for item in part.scan.files.items()):
        parts = [
            folder_name(part) if part in (".", "..") or len(part.encode()) > 200 or not part.isprintable() else part
            for part in re.split(r"[/\\]+", name)
            if part
        ]
        target, content = run.path.joinpath("files", *parts or ["unnamed"]), text.encode()
        try:
            if not target.exists() or target.read_bytes() != content:
                target.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(target, content)
                yield File(None, "/".join(parts), len(content))
        except OSError as error:  # such as a name that is a file once and a folder later
            reading.history.skipped.append(f"the file {name}: {error.strerror}")


def _write(run: RunFolder, reading: Reading, spool: _Spool, names: list[str], outcome: Outcome) -> tuple[int, int]:
    history, stored_names = reading.history, run.info().sources
    stored_index = [stored_names.index(name) for name in names]
    reached: dict[tuple[type, int], tuple[int, Event]] = {}  # the last of each kind from each source
    for event in _stored(run):
        if event.origin and origin_place(event.origin) >= reached.get((type(event), event.origin.source), (0,))[0]:
            reached[type(event), event.origin.source] = origin_place(event.origin), event
    counts = {Metrics: 0, Console: 0}

    def new(events: Iterable[tuple[int, Metrics | Console]]) -> Iterator[tuple[int, Event]]:
        """The last one is stored again if it has changed, since its line may have been half written."""
        for attempt, event in events:
            assert event.origin
            where, (mark, last) = origin_place(event.origin), reached.get((type(event), event.origin.source), (0, None))
            if where > mark or (where == mark and event != last):
                counts[type(event)] += len(event.values) if isinstance(event, Metrics) else 1
                yield attempt, event

    lines = ((reading.placed(line), sample) for line, sample in spool)
    console = (
        (line.attempt, Console(line.time, "stdout", line.text, _origin(line.place, line.rank, stored_index), sample))
        for line, sample in lines
    )
    _append(run, history, new(console), console=True)
    _append(run, history, new(_metrics(history, stored_index)))
    _append(run, history, ((1, event) for event in _findings(run, reading, stored_index)))
    for attempt in history.attempts:
        last = attempt is history.attempts[-1]
        ending, file = Exit(attempt.end, outcome if last else "unknown"), run.attempt(attempt.number).events_file(0)
        settings = [Config(None, strict(history.config))] if last and history.config else []
        tail = last_events(file) if file.exists() else []
        if tail[-1:] != [ending] or (settings and len(tail) > 1 and tail[-2:-1] != settings):
            _append(run, history, ((attempt.number, event) for event in (*settings, ending)))
    return counts[Metrics], counts[Console]


def import_job(
    store: Store, job: Job, options: Options, labels: Labels, judge: Callable[[History], Outcome | None]
) -> Imported | None:
    """`judge` gives the run's outcome, or None for a file that is not worth a run."""
    with tempfile.TemporaryFile() as file:
        spool = _Spool(file)
        reading = read_job(job, replace(options, every_line=spool.add))
        if (outcome := judge(reading.history)) is None:
            return None
        names = _source_names(job, reading.history)
        run = _run_for(store, job, labels, names, reading)
        counts = _write(run, reading, spool, names, outcome)
    return Imported(run.info().id, labels.project, str(run.path), outcome, *counts, reading.history.skipped)
