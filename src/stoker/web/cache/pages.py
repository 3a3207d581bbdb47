"""Console lines in the cache, in the order in which they are shown, in compressed pages."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cache as remembered
from functools import cached_property
from typing import Any

import numpy as np
import re2
import zstandard

from stoker.doctor.signatures import MAYBE_NOTABLE, is_notable
from stoker.web.cache.database import Cache

PAGE_LINES = 2048
MAX_LINE_CHARS = 8000
_PAGE_BYTES = 1 << 18
STDERR, SAMPLE, NOTABLE = 1, 2, 4
FACTS = np.dtype([("time", "f8"), ("place", "i8"), ("rank", "i4"), ("attempt", "i4"), ("flags", "u1")])

Facts = tuple[float, int, int, int, int]  # as in FACTS. An unknown time is NaN
Entry = tuple[Facts, str]


def matching_lines(pattern: Any, text: bytes) -> list[int]:
    """The numbers of the lines in which an RE2 pattern is found. It runs over the whole text, which is far faster."""
    found, line, position = [], 0, 0
    while position <= len(text) and (match := pattern.search(text, position)):
        found.append(line := line + text.count(b"\n", position, match.start()))
        position, line = text.find(b"\n", match.start()) + 1 or len(text) + 1, line + 1
    return found


class Page:
    def __init__(self, first: int, facts: bytes, text: bytes) -> None:
        self.first, self.facts, self._packed = first, np.frombuffer(facts, FACTS), text

    @cached_property
    def text(self) -> bytes:
        return zstandard.decompress(self._packed)

    @cached_property
    def lines(self) -> list[bytes]:
        return self.text.split(b"\n")


def line_count(cache: Cache) -> int:
    return int((cache.execute("SELECT first + count FROM pages ORDER BY first DESC LIMIT 1").fetchone() or [0])[0])


def page_holding(cache: Cache, index: int) -> Page:
    query = "SELECT first, facts, text FROM pages WHERE first <= ? ORDER BY first DESC LIMIT 1"
    return Page(*cache.execute(query, (index,)).fetchone())


def facts_of(cache: Cache, first: int) -> "np.ndarray":
    return np.frombuffer(cache.execute("SELECT facts FROM pages WHERE first = ?", (first,)).fetchone()[0], FACTS)


def notable_pages(cache: Cache) -> Iterator[Page]:
    return itertools.starmap(Page, cache.execute("SELECT first, facts, text FROM pages WHERE notable ORDER BY first"))


@remembered
def _maybe_notable() -> Any:
    return re2.compile(MAYBE_NOTABLE.encode())


def _one_line(text: str) -> str:
    text = text.replace("\n", " ")
    return text if len(text) <= MAX_LINE_CHARS else f"{text[: MAX_LINE_CHARS - 1000]} … {text[-997:]}"


def _insert(cache: Cache, first: int, facts: "np.ndarray", text: bytes) -> None:
    if len(text) > _PAGE_BYTES and len(facts) > 1:  # a search stops between pages, so each must be quick
        half, lines = len(facts) // 2, text.split(b"\n")
        _insert(cache, first, facts[:half], b"\n".join(lines[:half]))
        _insert(cache, first + half, facts[half:], b"\n".join(lines[half:]))
        return
    times = float(np.fmin.reduce(facts["time"])), float(np.fmax.reduce(facts["time"]))
    about = (
        len(facts),
        bool((facts["flags"] & NOTABLE).any()),
        *times,
        int(facts["place"].min()),
        int(facts["place"].max()),
    )
    row = (first, *about, facts.tobytes(), zstandard.compress(text, 1))
    cache.execute("INSERT OR REPLACE INTO pages VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def append(cache: Cache, entries: Iterable[Entry], for_the_doctor: bool = False) -> None:
    """If `for_the_doctor`, the lines that it would hold are flagged."""
    remaining = iter(entries)
    while batch := list(itertools.islice(remaining, PAGE_LINES)):
        facts, texts = np.array([entry[0] for entry in batch], FACTS), [entry[1] for entry in batch]
        joined = "\n".join(texts)
        if joined.count("\n") >= len(texts) or max(map(len, texts)) > MAX_LINE_CHARS:
            joined = "\n".join(map(_one_line, texts))
        text, first = joined.encode(errors="replace"), line_count(cache)
        for row in matching_lines(_maybe_notable(), text) if for_the_doctor else ():
            if not facts["flags"][row] & SAMPLE and is_notable(texts[row]):
                facts["flags"][row] |= NOTABLE
        if (
            first
            and len(facts) < PAGE_LINES
            and len((last := page_holding(cache, first)).facts) + len(facts) <= PAGE_LINES
        ):
            first, facts, text = last.first, np.concatenate([last.facts, facts]), last.text + b"\n" + text
        _insert(cache, first, facts, text)


def time_or_nan(time: float | None) -> float:
    return math.nan if time is None else time
