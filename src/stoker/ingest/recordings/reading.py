"""A recording as a scan: its terminal is read like any log, with the recording's clock."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import msgspec
import numpy as np

from stoker.ingest.console.scanner import Scanner
from stoker.ingest.console.terminal import Block
from stoker.ingest.options import Options
from stoker.ingest.recordings.editor import Editor
from stoker.ingest.recordings.rows import Row, rows
from stoker.ingest.recordings.shell import terminal_lines
from stoker.ingest.sheet import Scan
from stoker.record import queueing, scripts
from stoker.record.history import Line, place

_BLOCK_LINES = 20_000
_SLURM_WORDS = ("#SBATCH", "SLURM_", "srun ")


def read(texts: Iterable[str], form: str, source: int, options: Options, skipped: list[str]) -> Scan:
    scanner, editor = Scanner(options), Editor()
    scan, span = scanner.scan, [math.inf, -math.inf]

    def seen() -> Iterator[Row]:
        for row in rows(texts, form, skipped):
            span[:] = min(span[0], row.seconds), max(span[1], row.seconds)
            editor.see(row)
            yield row

    def scanned() -> Iterator[Line]:
        lines = terminal_lines(seen(), source, bare=form == "page")
        while block := list(itertools.islice(lines, _BLOCK_LINES)):
            places, times = np.array([line.place for line in block]), np.array([line.time for line in block])
            scanner.feed(Block("\n".join(line.text for line in block), places, False), times)
            yield from block

    jobs = queueing.queued_jobs(scanned())
    scanner.finish()
    scan.first_time, scan.last_time = span if math.isfinite(span[0]) else (math.nan, math.nan)
    scan.files = {name: file.text for name, file in editor.files.items()}
    found = (
        (name, scripts.Script(text, place(source, editor.files[name].line), 1))
        for name, text in scan.files.items()
        if editor.files[name].language == "shellscript" or name.endswith(scripts.SUFFIXES)
        if len(text) <= scripts.MAX_SCRIPT_CHARS and any(word in text for word in _SLURM_WORDS)
    )
    own = msgspec.to_builtins(dict(itertools.islice(found, scripts.MAX_SCRIPTS)))
    scan.facts = {queueing.TOPIC: msgspec.to_builtins(jobs), scripts.TOPIC: own}
    scan.skipped += skipped + editor.losses()
    return scan


def quoter(texts: Callable[[], Iterable[str]], form: str, source: int) -> Callable[[Iterable[int]], dict[int, str]]:
    def quote(places: Iterable[int]) -> dict[int, str]:
        wanted, lines = set(places), terminal_lines(rows(texts(), form, []), source, bare=form == "page")
        return {line.place: line.text.strip() for line in lines if line.place in wanted}

    return quote
