"""Split text into its numbers and the skeleton around them.

Lines with one skeleton read alike. So only the first is studied, and the rest are read in bulk by the position of
each number. Digits that are part of a word, as in `top5`, stay in the skeleton.
"""

import re
from typing import NamedTuple

import numpy as np

from stoker.record.history import Floats

SLOT = "\0"
_TAIL = r"[0-9]*(?:\.[0-9]+|\.(?=e[-+]))?(?:[eE][-+]?[0-9]+)?"
NUMERAL = re.compile(rf"([-0-9](?<![\w.@][-0-9])(?<![A-Za-z]-[0-9])(?:(?<!-)|[0-9]){_TAIL})", re.ASCII)
# Any number as it stands in one line, whether or not it is a slot.
VALUE = rf"(?:-?[0-9]{_TAIL}|-?\.[0-9]+(?:[eE][-+]?[0-9]+)?|-?(?i:nan|inf(?:inity)?)(?![A-Za-z_]))"

_MILLISECONDS = re.compile(r",(?<=\d:\d\d:\d\d,)(?=\d)")
_THOUSANDS = re.compile(r",(?=\d{3}(?!\d))(?:(?<=[^\d.,][1-9],)|(?<=[^\d.,][1-9]\d,)|(?<=[^\d.]\d\d\d,))")
_ANY_COMMA = re.compile(r",(?<=\d,)(?=\d)")
_CLEAR_DECIMAL_COMMA = re.compile(r"[A-Za-z] ?[:= ] ?-?(?:0,\d+|\d{1,3},(?:\d{1,2}|\d{4,}))(?![\d,.\])])")
_DECIMAL_POINT = re.compile(r"[A-Za-z] ?[:= ] ?-?\d+\.\d")
_BAR_GLYPHS = (
    ("%|", re.compile(r"%\|[^|\n]{0,400}\|"), "%||"),
    ("=", re.compile(r"\[[=>.]{5,200}\]"), "[=]"),
    ("[.", re.compile(r"\[[>.]{5,200}\]"), "[=]"),
    ("━", re.compile(r"[━╸╺][━╸╺─]*"), "━"),
)


def uses_decimal_commas(sample: str) -> bool:
    return len(_CLEAR_DECIMAL_COMMA.findall(sample)) > 2 * len(_DECIMAL_POINT.findall(sample)) + 1


def plain_numerals(text: str, decimal_commas: bool) -> str:
    """The text with numbers as Python reads them, and with bars that look the same however full they are."""
    for cue, glyphs, plain in _BAR_GLYPHS:
        if cue in text:
            text = glyphs.sub(plain, text)
    if not _ANY_COMMA.search(text):
        return text
    return _ANY_COMMA.sub(".", text) if decimal_commas else _THOUSANDS.sub("", _MILLISECONDS.sub(".", f"\n{text}"))[1:]


class Split(NamedTuple):
    skeletons: list[str]
    numbers: Floats  # of all lines in order, and then a 1 by which constants are multiplied


def split(text: str) -> Split:
    parts = NUMERAL.split(text)
    numerals = [*parts[1::2], "1"]
    return Split(SLOT.join(parts[::2]).split("\n"), np.fromiter(map(float, numerals), float, len(numerals)))


class Number(NamedTuple):
    """A number in one line: where it stands, and what it is multiplied by."""

    start: int
    end: int
    factor: float = 1.0

    @staticmethod
    def of(match: re.Match[str], group: int | str = 0, factor: float = 1.0) -> "Number":
        return Number(*match.span(group), factor)
