"""Study one line, and give the plan by which every line with its skeleton is read."""

import math
import re
from dataclasses import dataclass

from stoker.ingest.console import asides, tables
from stoker.ingest.console.bars import find_bar
from stoker.ingest.console.dicts import find_dict
from stoker.ingest.console.found import Found, context_of
from stoker.ingest.console.numerals import NUMERAL, VALUE, Number
from stoker.ingest.console.pairs import find_pairs
from stoker.ingest.console.prefixes import STAMP, blanked, peel
from stoker.ingest.options import Options
from stoker.ingest.sheet import POSITION, Form
from stoker.record.meaning import TRAINING, is_eval, is_loss, is_score, mentions_score, words

MAX_TEXT_CHARS = 4000  # of free text. A dict is read to the end of the line
_MAX_PROSE = 9

Field = tuple[int, float]  # which of the line's numbers, and its factor. Slot -1 is the number 1, for constants
_UNKNOWN: Field = (-1, math.nan)
NO_HEAD = (_UNKNOWN,) * (len(STAMP) + 1)
_ANY_VALUE = re.compile(r"\d|nan|inf", re.IGNORECASE)


@dataclass(slots=True)
class Plan:
    width: int  # how many numbers the line has
    skeleton: str = ""
    notable: bool = False
    head: tuple[Field, ...] = NO_HEAD  # the stamp's parts, and the rank
    form: Form | None = None
    fields: tuple[Field, ...] = ()  # count, total, epoch, epochs, three parts of the elapsed time, and the readings
    key_slots: tuple[int, ...] = ()  # numbers that are part of a name, so that the plan holds only for their values
    headers: tuple[tables.Header, ...] = ()
    cells: int = 0  # if it looks like a table's row
    opens_sample: bool = False
    is_sample: bool = False
    ends_sample: bool = False
    resumes: bool = False


class _Slots:
    def __init__(self, line: str) -> None:
        self.line = line
        self.spans = {match.span(): slot for slot, match in enumerate(NUMERAL.finditer(line))}
        self.pinned: set[int] = set()

    def pin(self, start: int, end: int) -> None:
        if any(map(str.isdigit, self.line[start:end])):
            self.pinned.update(slot for (first, last), slot in self.spans.items() if first < end and start < last)

    def field(self, number: Number | float | None) -> Field:
        if not isinstance(number, Number):
            return _UNKNOWN if number is None else (-1, number)
        if (slot := self.spans.get(number[:2])) is not None:
            return slot, number.factor
        self.pin(number.start, number.end)
        return -1, float(self.line[number.start : number.end]) * number.factor


def _by_pattern(line: str, pattern: re.Pattern[str], found: Found) -> bool:
    if not (match := pattern.search(line)):
        return False
    for name, text in match.groupdict().items():
        if text and (value := re.search(VALUE, text)):
            found.add(name, Number(match.start(name) + value.start(), match.start(name) + value.end()))
    return True


def _find_readings(line: str, text: str, found: Found) -> None:
    if "{" in line and (in_dict := find_dict(line, found)):
        start, message = in_dict
        found.in_dict = True
        text = text[:start]
        if message and not any(map(is_score, found.readings)):  # as Docker and JSON loggers wrap a line
            found.readings = {}
            text = blanked(line[: message[1]].removesuffix("\\n"), 0, message[0])
    if asides.holds_no_readings(text) or (asides.is_warning(line) and not mentions_score(line)):
        found.readings, found.position, found.count = {}, {}, ""
    else:
        found.context = "test" if asides.is_unlabelled_evaluation(text) else found.context
        find_pairs(text, found)


def _form(found: Found, by_pattern: bool) -> Form | None:
    keys = tuple(found.readings)
    scored = any(map(is_score, keys))
    if found.prose > (3 * _MAX_PROSE if scored and found.position else _MAX_PROSE) or not (keys or found.position):
        return None
    if not keys and found.prose > 3 and "bar" not in found.count:
        return None  # a sentence that mentions a step does not say that the run is there
    context = found.context or ""
    if found.context is None and is_eval(first := next(filter(is_score, keys), "")):
        of_training = any(not is_eval(key) and (is_loss(key) or not TRAINING.isdisjoint(words(key))) for key in keys)
        # A training bar may lead with the last evaluation, and Keras's evaluation bar may repeat the training loss.
        if "epoch" not in found.position if "bar" in found.count else not of_training and not found.in_dict:
            context = context_of(first) or ""
    return Form(keys, found.count, "epoch" in found.position, context, bool(found.stamp), by_pattern)


def study(line: str, options: Options, header: tables.Header | str | None = None) -> Plan:
    """`header` is that of the table in which the line may be a row: its names, or its line to align with."""
    slots, prefix = _Slots(line), peel(line[:MAX_TEXT_CHARS])
    found = Found(line, options.step_key)
    plan = Plan(len(slots.spans), is_sample=asides.is_labelled_sample(prefix.text))
    text, bar_start = find_bar(prefix.text, found)
    table_span = (prefix.body if bar_start is None or prefix.body < bar_start else 0, bar_start or len(text))
    by_pattern = options.pattern is not None and _by_pattern(line[:MAX_TEXT_CHARS], options.pattern, found)
    if not by_pattern and not plan.is_sample and _ANY_VALUE.search(line):
        cells = tables.row_cells(line, *table_span) if len(slots.spans) > 1 else None
        plan.cells = len(cells or ())
        names = tables.aligned_names(header, cells or []) if isinstance(header, str) else header
        if cells and names and len(cells) == len(names):
            tables.read_row(line, cells, names, found)
        else:
            _find_readings(line, text, found)
    if not found.readings and not plan.cells and len(text) < 1000 and mentions_score(text):
        plan.headers = tuple(tables.headers(line, *table_span, options.step_key))
    found.stamp = stamp = prefix.stamp or found.stamp
    plan.form = _form(found, by_pattern)
    if stamp or prefix.rank or found.rank:
        plan.head = (*(slots.field(stamp.get(part)) for part in STAMP), slots.field(found.rank or prefix.rank))
    if plan.form:
        position = [slots.field(found.position.get(name)) for name in POSITION[:-1]]
        elapsed = [*map(slots.field, found.elapsed), *[(-1, 0.0) if found.elapsed else _UNKNOWN] * 3][:3]
        plan.fields = (*position, *elapsed, *map(slots.field, found.readings.values()))
        for span in found.key_spans:
            slots.pin(*span)
    plan.key_slots = tuple(sorted(slots.pinned))
    plan.opens_sample = plan.is_sample or (not found.readings and bar_start is None and asides.opens_sample(text))
    terse = plan.form is not None and found.prose < 4 and (bool(found.position) or any(map(is_score, found.readings)))
    plan.ends_sample = not plan.is_sample and (bool(stamp) or terse or asides.is_never_a_sample(line))
    plan.resumes = bool(asides.RESUMING.search(text))
    return plan
