"""A page of a run's console. Patterns run on RE2, whose time is linear, and a request scans for a limited time."""

import math
import re
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import re2

from stoker.common.errors import UserError
from stoker.common.safetext import ESCAPE_SEQUENCE
from stoker.record.history import FIRST_DATED_TIME, NO_RANK, source_and_line
from stoker.web.cache import pages
from stoker.web.cache.context import context_of
from stoker.web.cache.database import Cache

SCAN_S = 0.08
MAX_PATTERN_CHARS = 500
_MAX_PROGRAM_SIZE = 2500  # at worst, RE2 takes this many steps for each byte
_ESCAPES = re.compile(ESCAPE_SEQUENCE.pattern.encode())
_ERRORS = (
    r"[a-z]Error\b|Exception\b|\b(?:ERROR|FATAL|CRITICAL|FAILED|CANCELLED|OOM|Killed|Aborted|KeyboardInterrupt)\b"
    r"|^E\d{4} "
    r'|File "[^"]*", line \d|(?i:\berror:? +[^ \d.=]|traceback \(most|\bfailed\b|out of memory|oom[-_]kill|timed out'
    r"|segmentation fault|no space left|\bnan\b)"
)


class LogQuery(msgspec.Struct, forbid_unknown_fields=True):
    run: str
    start: Annotated[int, msgspec.Meta(ge=0)] | None = None
    backward: bool = False
    limit: Annotated[int, msgspec.Meta(ge=1, le=5000)] = 200
    search: Annotated[str, msgspec.Meta(max_length=MAX_PATTERN_CHARS)] = ""
    regex: bool = False
    errors: bool = False
    rank: int | None = None
    collapse: Literal["off", "same", "alike"] = "off"


@lru_cache(maxsize=8)
def _compiled(text: str, regex: bool) -> Any:
    options = re2.Options()
    options.log_errors, options.never_nl, options.never_capture, options.max_mem = False, True, True, 2 << 20
    options.literal, options.case_sensitive = not regex, text != text.lower()
    try:
        pattern = re2.compile((f"(?m){text}" if regex else text).encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise UserError(
            f"The search is not a regular expression that RE2 takes: {reason.replace('(?m)', '')}."
        ) from error
    if pattern.programsize > _MAX_PROGRAM_SIZE:
        raise UserError("The search pattern is too complex. Use smaller repeat counts.")
    return pattern


def _plain(text: bytes) -> bytes:
    return _ESCAPES.sub(b"", text) if b"\x1b" in text else text


class _Scan:
    """Iterates over the lines that pass the filters, until the time is up. `position` is where to go on."""

    def __init__(self, cache: Cache, query: LogQuery) -> None:
        self._cache, self._query, self.total = cache, query, pages.line_count(cache)
        self.position = min(self.total, query.start if query.start is not None else self.total * query.backward)
        self.search = _compiled(query.search, query.regex) if query.search else None
        self._patterns = list(filter(None, (self.search, query.errors and _compiled(_ERRORS, True))))

    @property
    def ended(self) -> bool:
        return self.position == (0 if self._query.backward else self.total)

    def _rows(self, page: pages.Page) -> "np.ndarray":
        rows = np.arange(len(page.facts))
        rows = rows[(page.first + rows < self.position) == self._query.backward]
        if self._query.rank is not None:
            rows = rows[page.facts["rank"][rows] == self._query.rank]
        for pattern in self._patterns:
            if len(rows):
                rows = np.intersect1d(rows, np.array(pages.matching_lines(pattern, _plain(page.text)), int), True)
        return rows[::-1] if self._query.backward else rows

    def __iter__(self) -> Iterator[tuple[pages.Page, int]]:
        deadline, backward = time.monotonic() + SCAN_S, self._query.backward
        while not self.ended:
            page = pages.page_holding(self._cache, self.position - backward)
            for row in self._rows(page).tolist():
                self.position = page.first + row + backward  # so that a line which is not taken comes again
                yield page, row
            self.position = page.first + (0 if backward else len(page.facts))
            if time.monotonic() > deadline:
                return


def _shown(page: pages.Page, row: int, sources: list[str], search: Any) -> dict[str, Any]:
    stamp, where, rank, attempt, flags = page.facts[row].tolist()
    (source, line), text = source_and_line(where), page.lines[row]
    matches = (match[0] for match, _ in zip(search.finditer(_plain(text)), range(20), strict=False)) if search else ()
    return {
        "index": page.first + row,
        "text": text.decode(errors="replace"),
        "time": stamp if FIRST_DATED_TIME < stamp < math.inf else None,
        "rank": None if rank == NO_RANK else rank,
        "attempt": attempt,
        "stream": "stderr" if flags & pages.STDERR else "stdout",
        "file": sources[source] if source < len(sources) else None,
        "line": line,
        "error": not flags & pages.SAMPLE and _compiled(_ERRORS, True).search(_plain(text)) is not None,
        "matches": sorted({match.decode(errors="replace") for match in matches if match}),
    }


def log_page(cache: Cache, query: LogQuery) -> dict[str, Any]:
    scan, dropped = _Scan(cache, query), b"0123456789" * (query.collapse == "alike")
    groups: list[list[Any]] = []  # the page and row of the first line, the count, and the last line's index
    previous = None
    for page, row in scan:
        likeness = None if query.collapse == "off" else page.lines[row].translate(None, dropped)
        if likeness is not None and likeness == previous:
            groups[-1][2] += 1
            if query.backward:
                groups[-1][:2] = page, row
            else:
                groups[-1][3] = page.first + row
        elif len(groups) == query.limit:
            break
        else:
            groups.append([page, row, 1, page.first + row])
            previous = likeness
    sources = context_of(cache).sources
    lines = [
        _shown(page, row, sources, scan.search) | {"count": count, "last": last} for page, row, count, last in groups
    ]
    return {
        "lines": lines[::-1] if query.backward else lines,
        "next": scan.position,
        "ended": scan.ended,
        "total": scan.total,
    }
