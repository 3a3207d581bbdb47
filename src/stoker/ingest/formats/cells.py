"""One cell of a table as a number, however a program or a spreadsheet wrote it."""

import re
import unicodedata
from datetime import UTC, datetime

import numpy as np

from stoker.ingest.console.clock import DAY, Clock
from stoker.ingest.console.dicts import TIME_KEYS
from stoker.ingest.console.numerals import VALUE, Number
from stoker.ingest.console.prefixes import STAMP, read_stamp

_NUMERIC = re.compile(rf"\+?{VALUE}")
_WRAPPED = re.compile(rf"(?:tensor\(|\[)?\+?({VALUE})(?:%|\]|[,)].*)?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_DOTTED = re.compile(r"-?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+(?:[eE][-+]?\d+)?")
_SPREADSHEET_DAYS_TO_1970 = 25569


def is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell.strip().replace(",", ".", 1).replace(",", "")) or _DOTTED.fullmatch(cell))


def has_decimal_comma(cell: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(cell)) and not _GROUPED.fullmatch(cell)


def is_date_column(key: str) -> bool:
    return key.lower() in ("timestamp", "date", "datetime")


def unix_time(text: str) -> float | None:
    """Of a date with a time of day. Without a zone it counts as UTC."""
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        parts = (read_stamp(text, 0, 60) or [{}])[0]
    if "year" not in parts:
        return None
    found = (parts.get(name, np.nan) for name in STAMP)
    numbers = [float(text[p.start : p.end]) * p.factor if isinstance(p, Number) else p for p in found]
    return float(Clock().seconds(np.array([numbers]))[0])


def _number(cell: str, decimal_commas: bool) -> float | None:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell)
    if decimal_commas:
        cell = (cell.replace(".", "") if _DOTTED.fullmatch(cell) else cell).replace(",", ".").replace(" ", "")
    try:
        return float(cell)
    except ValueError:
        if _GROUPED.fullmatch(cell):
            return float(cell.replace(",", ""))
        return float(wrapped[1]) if (wrapped := _WRAPPED.fullmatch(cell)) else None


def value_of(cell: str, key: str, decimal_commas: bool) -> float | str:
    """The cell's text, if it is no number and no time."""
    if (number := _number(cell, decimal_commas)) is None:
        return (key.lower() in TIME_KEYS and unix_time(cell)) or cell
    return (number - _SPREADSHEET_DAYS_TO_1970) * DAY if is_date_column(key) and 40_000 < number < 60_000 else number
