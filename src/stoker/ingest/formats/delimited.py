"""CSV and TSV as programs and spreadsheets save them: any separator, decimal commas, title rows, repeated headers."""

import csv
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from stoker.common.units import counted
from stoker.ingest.console.dicts import TIME_KEYS
from stoker.ingest.console.numerals import VALUE
from stoker.ingest.console.terminal import Block
from stoker.ingest.formats.documents import add_record
from stoker.ingest.sheet import Records, Scan

MAX_TITLE_ROWS = 30

_NUMERIC = re.compile(rf"\+?{VALUE}")
_WRAPPED = re.compile(rf"(?:tensor\(|\[)?\+?({VALUE})(?:%|\]|[,)].*)?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_DOTTED = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")


class Dialect(NamedTuple):
    separator: str
    header_row: int
    decimal_commas: bool


def _split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell.strip().replace(",", ".", 1).replace(",", "")) or _DOTTED.fullmatch(cell))


def _is_header(cells: list[str]) -> bool:
    named = [cell for cell in cells if cell.strip()]
    return len(named) > 1 and not any(_is_numeric(cell) or re.search(r"[:=] ?-?\d|[{}]", cell) for cell in named)


def dialect_of(head: str) -> Dialect | None:
    """A header among the first rows, below which nearly every row has as many cells, some of them numbers."""
    lines = head[:200_000].split("\n")[: MAX_TITLE_ROWS + 200]
    for number, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for separator in sorted(filter(line.count, ",\t;"), key=line.count, reverse=True):
            if not _is_header(header := _split(line, separator)):
                continue
            below = [_split(row, separator) for row in lines[number + 1 :] if row.strip()]
            rows = [
                row
                for row in below
                if len(row) - (not row[-1:] or not row[-1]) <= len(header) <= len(row) and any(map(_is_numeric, row))
            ]
            if rows and rows[0] is below[0] and len(rows) >= 0.8 * (len(below) - 1):
                cells = [cell.strip() for row in rows for cell in row]
                commas = any(
                    re.fullmatch(r"-?[\d.]+,\d+(?:[eE][-+]?\d+)?", c) and not _GROUPED.fullmatch(c) for c in cells
                )
                points = any("." in cell and _is_numeric(cell) for cell in cells)
                return Dialect(separator, number, commas or (separator == ";" and not points))
    return None


def _value(cell: str, key: str, decimal_commas: bool) -> float | str:
    if decimal_commas:
        cell = (cell.replace(".", "") if _DOTTED.fullmatch(cell) else cell).replace(",", ".").replace(" ", "")
    try:
        return float(cell)
    except ValueError:
        pass
    if _GROUPED.fullmatch(cell):
        return float(cell.replace(",", ""))
    if wrapped := _WRAPPED.fullmatch(cell):
        return float(wrapped[1])
    if key.lower() in TIME_KEYS:
        try:
            moment = datetime.fromisoformat(cell)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            pass
    return cell


def _rows(found: Iterable[Block], dialect: Dialect) -> Iterator[tuple[int, list[str], bool]]:
    """Each row's place and cells, and whether the file ends within it."""
    passed = 0
    for block in found:
        lines = block.text.split("\n")
        for number, (where, line) in enumerate(zip(block.places.tolist(), lines, strict=True), 1):
            if passed + number > dialect.header_row and line.strip(f" {dialect.separator}"):
                yield where, _split(line, dialect.separator), block.unterminated and number == len(lines)
        passed += len(lines)


def read(found: Iterable[Block], dialect: Dialect, scan: Scan, records: Records) -> None:
    header: list[str] = []
    above: list[str] = []
    bad = 0
    for where, cells, unterminated in _rows(found, dialect):
        if not header or (
            not any(map(_is_numeric, cells)) and _is_header(cells) and header[0] in map(str.strip, cells)
        ):
            header = [cell.strip() for cell in cells]
            continue
        if unterminated and (
            len(cells) < len(header)
            or (above and len(cells[-1].partition(".")[2]) < len(above[-1].partition(".")[2]) - 2)
        ):
            scan.skipped.append("the last cell, which is cut short")
            cells = cells[:-1]
        elif len(cells) < len(header) or any(cells[len(header) :]):
            bad += 1
            continue
        named = ((key, cell.strip()) for key, cell in zip(header, cells, strict=False) if key and cell)
        add_record(records, where, {key: _value(cell, key, dialect.decimal_commas) for key, cell in named})
        above = cells
    if bad:
        scan.skipped.append(f"{counted(bad, 'row')} with another number of cells than the header")
