"""Progress bars: how far they are, and how long they have run."""

import re

from stoker.ingest.console.found import Found
from stoker.ingest.console.numerals import Number
from stoker.ingest.console.prefixes import blanked
from stoker.ingest.sheet import CountKind

SCALES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9}
_COUNT = r"(?<![\d.])(?P<count>\d+(?:\.\d+)?)(?P<count_scale>[kM])?"
_TOTAL = r"(?P<total>\d+(?:\.\d+)?)(?P<total_scale>[kM])?"
_ELAPSED = r"(?:(?P<h>\d+):)?(?P<m>\d+):(?P<s>\d\d)"
_RATE = r"(?:,\s*[\d.?]+ ?[A-Za-z]{1,12}/[A-Za-z]{1,12})?"
_BARS: list[tuple[str, CountKind, re.Pattern[str]]] = [  # a cue, and the pattern that it is worth trying for
    ("<", "bar", re.compile(rf"(?:(?<!\d)\d+%\s?\|*\s*)?{_COUNT}/{_TOTAL} \[{_ELAPSED}<[\d:?]+{_RATE}")),  # tqdm
    ("it [", "bar", re.compile(rf"{_COUNT}it \[{_ELAPSED}{_RATE}")),  # tqdm without a total
    ("it/", "bar", re.compile(rf"{_COUNT}it/{_TOTAL}(?:it)? rate:\S+ remaining:\S+ elapsed:{_ELAPSED} postfix:")),
    ("/", "mean-bar", re.compile(rf"{_COUNT}/{_TOTAL} (?:\[=\]|━ \d|- \d+s -)(?: - ETA: \S+)?")),  # Keras
    ("━", "bar", re.compile(rf"(?:(?<!\d)\d+% )?━\s+{_COUNT}/{_TOTAL}(?: {_ELAPSED})?")),  # Rich
]
_BAR_CLAIM = 5  # above a step in the bar's postfix, which tqdm rounds to three digits


def find_bar(text: str, found: Found) -> tuple[str, int | None]:
    """The text without its bar, and where the bar began."""
    for cue, kind, pattern in _BARS:
        if cue in text and (bar := pattern.search(text)):
            groups = {name: value for name, value in bar.groupdict().items() if value}
            count, total = (
                Number.of(bar, name, SCALES.get(groups.get(f"{name}_scale", ""), 1)) if name in groups else None
                for name in ("count", "total")
            )
            if count:
                found.set_count(kind, _BAR_CLAIM, count, total)
            found.elapsed = [Number.of(bar, n, size) for n, size in (("h", 3600), ("m", 60), ("s", 1)) if n in groups]
            return blanked(text, bar.start(), bar.end() - bar[0][-1].isdigit() * (kind == "mean-bar")), bar.start()
    return text, None
