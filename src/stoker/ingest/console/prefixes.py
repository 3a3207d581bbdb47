"""Find a line's time and rank, and blank what launchers and loggers put around the message."""

import re
from typing import NamedTuple

from stoker.ingest.console.numerals import Number

BLANK = "\x1f"  # stands for removed text, keeps positions, and separates as a bar would
STAMP = ("year", "month", "day", "hour", "minute", "second", "zone")

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = rf"(?P<name>(?i:{'|'.join(_MONTHS)}))[a-z]{{0,6}}"
_CLOCK = re.compile(
    r"(?<![\d:.])(?P<hour>[012]?\d):(?P<minute>[0-5]\d):(?P<second>[0-6]\d(?:\.\d+)?)(?!\d)"
    r"(?: ?(?P<half>[AP]M)\b)?(?:Z\b| ?(?P<sign>[-+])(?P<zone>[01]\d)(?::00|:30|(?P<hundreds>00))(?![\d:]))?"
)
_DATES = [  # each is what may stand just before the clock
    re.compile(rf"(?<![\d/.-]){date}\Z")
    for date in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)(?:[T_-]|,? {1,2}| at | \| )",
        r"(?P<month>\d\d?)/(?P<day>\d\d?)/(?P<year>\d{4}|\d\d)[, ]{1,2}",
        r"(?P<day>\d\d?)[.-](?P<month>\d\d?)[.-](?P<year>\d{4})[, ]{1,2}",
        r"(?P<year>\d\d)-(?P<month>\d\d)-(?P<day>\d\d) ",
        r"(?P<month>\d\d)[-/](?P<day>\d\d) ",
        r"\b[IWEFVD](?P<month>[01]?\d)(?P<day>[0-3]\d) ",
        rf"(?P<day>\d\d?)[ -]{_NAME}[ -](?P<year>\d{{4}}|\d\d) ",
        rf"\b(?:[A-Z][a-z]{{2}} )?{_NAME} {{1,2}}(?P<day>\d\d?),? (?:(?P<year>\d{{4}}) )?",
    )
]
_LATE_YEAR = re.compile(r"(?: [A-Z]{3,4})? (\d{4})\b")
_NOT_NOW = re.compile(
    r"(?i)(?:eta|until|remaining|built|expires?|estimated|finish|end ?time|modified|created)\W.{0,20}\Z"
)
_SAYS_WHEN = re.compile(
    r"(?i)(?:cancelled at|datetime:|started|start(?:ing)? (?:time|at)|finished at|time\W{1,6}).{0,30}\Z"
)
_ONLY_TAGS = re.compile(r"(?:[\W\d]|\[[^\]]{0,40}\]|\([^)]{0,60}\)|INFO|WARNING|ERROR|DEBUG)*+")
_DATA = re.compile(r"%|\d\.\d|\d\s+\d")  # then the clock is a duration in a bar or a table
_UNIX_TIME = re.compile(r"\W{0,2}(1\d{9}\.\d+)\b")

_RANKS = re.compile(
    r"(?i)\[(?:global[ _])?(?:rank|default|proc(?:ess)?|worker|gpu)[ _:=]{0,2}(\d+)(?:/\d+)?\]:?"
    r"|\[\d+,(\d+)\]<std(?:out|err)>:|\(\w+ pid=\d+(?:, ip=[\d.]+)?(?:, rank=(\d+))?\)"
    r"|(?:^|(?<=[|\x1f(\[])|(?<=[|\x1f\]-] ))(?:global[ _])?rank[ :=_]{0,2}(\d+)(?:/\d+)?(?![\d.])"
)
_SRUN_LABEL = re.compile(r" {0,4}(\d{1,7}):(?: |$)")
_LEVEL = r"(?:INFO|WARNING|WARN|ERROR|DEBUG|CRITICAL|FATAL)"
_LOGGER = re.compile(
    rf"(?<![\w.])(?:[\w.]{{1,80}}(?: - |\]\[| ))?{_LEVEL}\b(?::[\w.]{{1,80}}:| - [\w.]{{1,80}} - )?"
    r"|(?<![\w./-])(?:\d+ )?[\w./-]{1,200}\.(?:py|cpp|cc|cu|h)(?::\d+|\(\d+\)|\[line: ?\d+\])(?::\w+)?"
    rf"|(?<![\w.-])(?:[\w.-]{{1,60}}:\d+\t){{1,2}}{_LEVEL}"
    r"|\(\w{1,40}:\d+\)|\[pod/[^\]]{1,200}\]|\bstd(?:out|err) [FP] |^[A-Za-z][\w.-]{0,60}\d: |^[\w.-]{1,60}[-_]\d+ +\| "
)
_PATHS = re.compile(
    r"(?<![^\s'\"=(\[])(?:(?:\w{2,5}:/|\.{0,2}|~)/[A-Za-z_./][^\s,|'\"]*"
    r"|[^\s'\"]{1,300}\.(?:ckpt|pth?|h5|hdf5|bin|npz|pkl|safetensors|keras|tar)\b)"
)


class Prefix(NamedTuple):
    stamp: dict[str, Number | float]
    rank: Number | None
    text: str  # the line with all of that blanked
    body: int  # where the message begins


def blanked(text: str, start: int, end: int) -> str:
    return text[:start] + BLANK * (end - start) + text[end:]


def _blank(match: re.Match[str]) -> str:
    return BLANK * len(match[0])


def read_stamp(text: str, start: int, end: int) -> tuple[dict[str, Number | float], int, int] | None:
    """The parts of the first time of day in a span of text, with its date if it has one, and where they stand."""
    if not (clock := _CLOCK.search(text, start, end)):
        return None
    parts: dict[str, Number | float] = {name: Number.of(clock, name) for name in ("hour", "minute", "second")}
    if clock["half"]:  # a negative hour marks the twelve-hour clock, and the zone makes up the afternoon
        parts |= {"hour": Number.of(clock, "hour", -1), "zone": -12.0 * (clock["half"] == "PM")}
    elif clock["zone"]:
        signed = clock["sign"] == "-" and text[clock.start("sign") - 1] == " "
        factor = (-1 if clock["sign"] == "-" and not signed else 1) / (100 if clock["hundreds"] else 1)
        parts["zone"] = Number(
            clock.start("zone") - signed, clock.end("hundreds" if clock["hundreds"] else "zone"), factor
        )
    first, last = clock.span()
    if date := next(filter(None, (date.search(text, max(start, first - 32), first) for date in _DATES)), None):
        found = {name: value for name, value in date.groupdict().items() if value}
        parts |= {name: Number.of(date, name) for name in found if name != "name"}
        if "name" in found:
            parts["month"] = _MONTHS.index(found["name"].lower()) + 1.0
            if "year" not in found and (year := _LATE_YEAR.match(text, last)):
                parts["year"], last = Number.of(year, 1), year.end()
        elif int(found["month"]) > 12:
            parts["month"], parts["day"] = parts["day"], parts["month"]
        first = date.start()
    return parts, first, last


def unix_stamp(seconds: Number) -> dict[str, Number | float]:
    return {"year": 1970.0, "month": 1.0, "day": 1.0, "hour": 0.0, "minute": 0.0, "second": seconds}


def _stamp(line: str) -> tuple[dict[str, Number | float], str]:
    if found := read_stamp(line, 0, 200):
        parts, first, last = found
        before = line[:first]
        if "day" in parts:
            now = (first < 70 or _SAYS_WHEN.search(before)) and not _NOT_NOW.search(before)
            return parts if now else {}, blanked(line, first, last)
        if _ONLY_TAGS.fullmatch(before) and not _DATA.search(before) and "<" not in line[first - 1 : last + 1]:
            return parts, blanked(line, first, last)
    elif unix := _UNIX_TIME.match(line):
        return unix_stamp(Number.of(unix, 1)), blanked(line, *unix.span())
    return {}, line


def peel(line: str) -> Prefix:
    stamp, text = _stamp(line)
    rank = None
    if label := _SRUN_LABEL.match(text):
        rank, text = Number.of(label, 1), blanked(text, *label.span())
    head, rest = _LOGGER.sub(_blank, text[:240]), text[240:]
    # srun numbers tasks, and torchrun within it the ranks, so the later tag wins. NCCL's own "[Rank 6]" is of a group.
    tags = [tag for tag in _RANKS.finditer(head) if tag.start() < 120]
    if numbered := [tag for tag in tags if tag.lastindex]:
        best = next((tag for tag in reversed(numbered) if tag[0].endswith("]:")), numbered[0])
        rank = Number.of(best, best.lastindex or 0)
    for tag in tags:
        head = blanked(head, *tag.span())
    body = head.rfind(BLANK, 0, 160) + 1
    text = head + rest
    return Prefix(stamp, rank, _PATHS.sub(_blank, text) if "/" in text or "." in text else text, body)
