"""Tables in console text: a header of names, and rows of numbers somewhere below it."""

import re

from stoker.ingest.console.bars import SCALES
from stoker.ingest.console.found import Found
from stoker.ingest.console.numerals import VALUE, Number
from stoker.ingest.counters import counter_named
from stoker.record.meaning import is_score

Header = tuple[str, ...]
_CELL = re.compile(rf"\**(?P<value>{VALUE})(?:(?P<scale>[kKM])|/(?P<total>\d+)|%|G|GB|m?s)?[*:]*")
_SPLITTERS = [re.compile(pattern) for pattern in (r"[|│┃]", r"\t", r"[,;]", r"\s{2,}", r"\s+")]
_NAME = re.compile(r"|.*[^\W_].*")
_EDGES = " \t-:\x1f"


def _cells(text: str, start: int, end: int, splitter: re.Pattern[str]) -> list[tuple[int, int]]:
    edges = [start, *(edge for match in splitter.finditer(text, start, end) for edge in match.span()), end]
    spans = []
    for first, last in zip(edges[::2], edges[1::2], strict=True):
        cell = text[first:last]
        spans.append(
            (first + len(cell) - len(cell.lstrip()), first + max(len(cell.rstrip()), len(cell) - len(cell.lstrip())))
        )
    return spans[spans[0][0] == spans[0][1] : len(spans) - (spans[-1][0] == spans[-1][1])]


def _body(text: str, start: int, end: int) -> tuple[int, int]:
    lead = re.match(r"[\]:\s]*(?:- )?", text[start:end]) if start else None
    return start + (lead.end() if lead else 0), start + len(text[start:end].rstrip(_EDGES))


def headers(text: str, start: int, end: int, step_key: str | None) -> list[Header]:
    """Each way in which the text splits into the names of columns."""
    start, end = _body(text, start, end)
    found = []
    for splitter in _SPLITTERS:
        names = tuple(text[first:last].strip("*") for first, last in _cells(text, start, end, splitter))
        plain = len(names) > 1 and all(
            len(name) <= 40 and _NAME.fullmatch(name) and not _CELL.fullmatch(name) for name in names
        )
        if plain and any(is_score(name) or name == step_key for name in names):
            found.append(names)
            if splitter in _SPLITTERS[:3]:
                break
    return [names for names in found if sum(bool(is_score(n) or counter_named(n, step_key)) for n in names) > 1]


def row_cells(text: str, start: int, end: int) -> list[tuple[int, int]] | None:
    """The cells of a line that is mostly bare numbers."""
    start, end = _body(text, start, end)
    splitter = next((one for one in _SPLITTERS[:3] if one.search(text, start, end)), _SPLITTERS[-1])
    cells = _cells(text, start, end, splitter)
    numeric = sum(bool(_CELL.fullmatch(text, *cell)) for cell in cells)
    worded = sum(any(map(str.isalpha, text[slice(*cell)])) and not _CELL.fullmatch(text, *cell) for cell in cells)
    return cells if numeric > max(1, worded) else None


def aligned_names(header_line: str, cells: list[tuple[int, int]]) -> Header | None:
    """The names above right-aligned cells, for rows with empty cells or an index, and names that run together."""
    names, start = [], 0
    for _, end in cells:
        above = header_line[start:end]
        if end > len(header_line) or header_line[end : end + 1].strip() or (above.strip() and above[-1] == " "):
            return None
        names.append(above.strip().rpartition("  ")[2])
        start = end
    return tuple(names) if any(map(is_score, names)) else None


def read_row(text: str, cells: list[tuple[int, int]], header: Header, found: Found) -> None:
    for name, span in zip(header, cells, strict=True):
        if cell := _CELL.fullmatch(text, *span):
            total = Number.of(cell, "total") if cell["total"] else None
            found.add(name, Number.of(cell, "value", SCALES.get(cell["scale"], 1)), total)
