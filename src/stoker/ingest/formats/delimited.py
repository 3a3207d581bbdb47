"""CSV and TSV as programs and spreadsheets save them: any separator, decimal commas, title rows, repeated headers."""

import csv
import re
from collections.abc import Iterable
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.common.units import counted
from stoker.ingest.console.dicts import is_unix_time
from stoker.ingest.console.terminal import Block
from stoker.ingest.counters import counter_named
from stoker.ingest.formats.cells import has_decimal_comma, is_date_column, is_numeric, value_of
from stoker.ingest.formats.documents import add_record
from stoker.ingest.sheet import Records, Scan
from stoker.record.history import Floats
from stoker.record.meaning import is_score

MAX_TITLE_ROWS = 30
_SUMMARIES = {"total", "sum", "mean", "average"}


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


def _is_header(cells: list[str]) -> bool:
    named = [cell for cell in cells if cell.strip()]
    return len(named) > 1 and not any(is_numeric(cell) or re.search(r"[:=] ?-?\d|[{}]", cell) for cell in named)


def dialect_of(head: str) -> Dialect | None:
    """A header among the first rows, below which nearly every row has as many cells, some of them numbers."""
    lines = head[:200_000].split("\n")[: MAX_TITLE_ROWS + 200]
    for number, line in enumerate(lines[:MAX_TITLE_ROWS]):
        for separator in sorted(filter(line.count, ",\t;"), key=line.count, reverse=True):
            if not _is_header(header := _split(line, separator)):
                continue
            below = [_split(row, separator) for row in lines[number + 1 :] if row.strip()]
            if below and len(below[0]) == len(header) and not any(map(is_numeric, below[0])):
                if any(is_score(cell) or counter_named(cell) for cell in below[0]):
                    continue  # the names are in the second row, under groups
                del below[0]  # a row of units
            rows = [
                row
                for row in below
                if len(row) - (not row[-1:] or not row[-1]) <= len(header) <= len(row) and any(map(is_numeric, row))
            ]
            if rows and rows[0] is below[0] and len(rows) >= 0.8 * (len(below) - 1):
                cells = [cell.strip() for row in rows for cell in row]
                commas = any(map(has_decimal_comma, cells))
                points = any("." in cell and is_numeric(cell) for cell in cells)
                return Dialect(separator, number, commas or (separator == ";" and not points))
    return None


def _all_numbers(text: str, width: int, dialect: Dialect) -> tuple[Floats, NDArray[np.bool_]] | None:
    """A block of rows as values and whether each cell is filled, if it holds only whole rows of plain numbers."""
    separator = dialect.separator
    if '"' in text or set(map(methodcaller("count", separator), text.split("\n"))) != {width - 1}:
        return None
    cells = (text.replace(",", ".") if dialect.decimal_commas else text).replace("\n", separator).split(separator)
    filled = np.fromiter(map(bool, cells), bool, len(cells))
    values = np.zeros(len(cells))
    try:
        values[filled] = np.fromiter(map(float, filter(None, cells)), float)
    except ValueError:
        return None
    return values.reshape(-1, width), filled.reshape(-1, width)


class _Table:
    def __init__(self, dialect: Dialect, scan: Scan, records: Records) -> None:
        self.dialect, self.scan, self.records = dialect, scan, records
        self.header: list[str] = []
        self.above: list[str] = []
        self.numeric_keys: set[str] = set()
        self.titles_left, self.bad_rows, self.bad_cells = dialect.header_row, 0, 0

    def _is_cut(self, cells: list[str]) -> bool:
        decimals = [len(row[-1].replace(",", ".").partition(".")[2]) for row in (cells, self.above) if row]
        return len(cells) < len(self.header) or decimals[0] < decimals[-1] - 2

    def read_row(self, where: int, line: str, unterminated: bool) -> None:
        header, dialect = self.header, self.dialect
        self.titles_left -= 1
        if self.titles_left >= 0 or not line.strip(f" {dialect.separator}"):
            return
        cells = [cell.strip() for cell in _split(line, dialect.separator)]
        if not header or (header[0] in cells and _is_header(cells)):
            self.header = cells
            return
        if cells and unterminated and self._is_cut(cells):
            self.scan.skipped.append("the last cell, which is cut short")
            cells = cells[:-1]
        elif len(cells) < len(header) or any(cells[len(header) :]):
            self.bad_rows += 1
            return
        named = ((key, cell) for key, cell in zip(header, cells, strict=False) if key and cell)
        record = {key: value_of(cell, key, dialect.decimal_commas) for key, cell in named}
        if cells and cells[0].lower() in _SUMMARIES and header[0] in self.numeric_keys:
            self.scan.skipped.append(f"the row '{cells[0]}', which is not a reading")
            return
        self.numeric_keys.update(key for key, value in record.items() if isinstance(value, float))
        self.bad_cells += sum(isinstance(value, str) and key in self.numeric_keys for key, value in record.items())
        add_record(self.records, where, record)
        self.above = cells

    def read_in_bulk(self, block: Block) -> bool:
        header = self.header
        plain = header and all(header) and len(set(header)) == len(header) and "value" not in header
        if block.unterminated or not plain or (self.dialect.decimal_commas and "." in block.text):
            return False
        if (found := _all_numbers(block.text, len(header), self.dialect)) is None:
            return False
        values, filled = found
        if any(is_date_column(key) and 0 < values[0, column] < 1e9 for column, key in enumerate(header)):
            return False
        _, firsts, pattern_of = np.unique(
            np.packbits(filled, axis=1).view(f"V{-(-len(header) // 8)}").ravel(), True, True
        )
        for pattern, first in enumerate(firsts.tolist()):
            rows = pattern_of == pattern
            columns = {key: values[rows, column] for column, key in enumerate(header) if filled[first, column]}
            clock = next((key for key, column in columns.items() if is_unix_time(key, column[0])), None)
            times = columns.pop(clock) if clock else np.full(rows.sum(), np.nan)
            self.records.add_columns(block.places[rows], columns, np.where(times > 1e11, times / 1000, times))
        self.above = _split(block.text.rpartition("\n")[2], self.dialect.separator)
        return True


def read(found: Iterable[Block], dialect: Dialect, scan: Scan, records: Records) -> None:
    table = _Table(dialect, scan, records)
    for block in found:
        if not table.read_in_bulk(block):
            for where, line in zip(block.places.tolist(), block.text.split("\n"), strict=True):
                table.read_row(where, line, block.unterminated)
    if table.bad_rows:
        scan.skipped.append(f"{counted(table.bad_rows, 'row')} with another number of cells than the header")
    if table.bad_cells:
        scan.skipped.append(f"{counted(table.bad_cells, 'cell')} with text in a column of numbers")
