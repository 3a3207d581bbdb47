"""Readings in free text: `key: value`, `key=value`, `key value`, `value unit`, and bare counters such as `[3/10]`."""

import re

from stoker.ingest.console.bars import SCALES
from stoker.ingest.console.dicts import WRAPPER
from stoker.ingest.console.found import Found, context_of
from stoker.ingest.console.numerals import VALUE, Number
from stoker.ingest.counters import counter_named
from stoker.record.meaning import AVERAGED, TEST, TRAINING, VALIDATION, is_metric, is_score

MAX_GAP_CHARS = 120

_DURATION = re.compile(
    r"(?<![\w.])(?:\d+ days?, )?\d+:\d\d:\d\d(?:\.\d+)?|(?<![\w.:])\d+:[0-5]\d(?![\w.:])|\b\d+[hm] ?\d+[ms]\b"
)
_UNIT = (
    r"(?P<unit>(?:[A-Za-z]{1,12}(?:/| per )(?:s|sec|second)(?:/[A-Za-z]+)?|(?:ms|us|s|sec)/[a-z]{2,9}|[mµu]s|"
    r"s|secs?|seconds|min|[KMGT]i?B|TFLOPS|TFLOPs|tps)(?![\w/]|\s?[:=]))"
)
_NUMBER = re.compile(
    rf"(?<![\w.@])(?<![A-Za-z][-/])(?P<value>{VALUE})(?:(?P<scale>[kKMGB])\b)?"
    rf"(?:(?:\s{{0,8}}/\s{{0,12}}| of )(?P<total>\d+)(?![\d.])(?P<total_scale>[kK]\b)?)?(?: ?%| ?{_UNIT})?(?![\w]|\.\d)"
)
_GLUED_COUNTER = re.compile(r"(?i)\b(epoch|step|iter|batch)[-_]?(\d+)(?:/(\d+))?\b")
_NUMBER_FIRST = re.compile(r"\b(?:\d+-)?(\d+)(epoch|batch)\b")  # "5epoch:train:1-50batch"
_ABSENT = re.compile(r"(?i)\w+\s?[:=]\s?(?:n/a|none)")
_IN_UNIT = re.compile(r"(\w+) in (m?s)$")
_AS_PERCENT = re.compile(rf"\s*\(\s*({VALUE})%\)")
_SEPARATOR = re.compile(
    rf"(?:\((?:train|val|test)\))?['\"]?(?:\s*(?P<sign>:=|[:=]|->|=>)|\s(?P<verb>is|was|reached))?"
    rf"\s*(?:{WRAPPER}|[\[(#+]|['\"](?=\Z))?\s*\Z"
)
_SEPARATOR_CHARS = " \t\x1f:=>-'\"[(#+"
_KEY = re.compile(r"(?:[^\W\d]|[@#])(?:[\w@#/.%+*-]|\([^()|]{1,24}\)|\[[A-Za-z/%]{1,8}\]| (?! |- ))*+\Z")
_KEY_START = re.compile(r"(?<![\w@#/.%+-])(?:[^\W\d]|[@#])")
_AT_A_POSITION = re.compile(r"(.+?) (?:at|after|for|in|on|of|@)(?: the| end| of)* (?:global |training )?\w+$")
_TRAILING_KEY = re.compile(r" ((?:[A-Za-z]\w* )?[A-Za-z]\w*)\s*(?:[|,;\x1f]|$)")
_EPOCH_AND_BATCH = re.compile(r"[\s\x1f]*\[ *(\d+), *(\d+)\]")
_TWO_CELLS = re.compile(r"[\s\x1f]*[|│]\s*([^|│]{1,60}?)\s*[|│]\s*(\S+)\s*[|│]\s*")
_WORDS = re.compile(r"[A-Za-z][\w.]*")
_FILLER = {
    *("from", "to", "of", "at", "by", "for", "in", "on", "with", "than", "and", "or", "the", "a", "is", "are", "be"),
    *("after", "over", "about", "not", "has", "have", "as", "if", "when", "got", "took", "using", "line"),
}
_QUALIFIERS = TRAINING | VALIDATION | TEST | AVERAGED | {"total", "best", "lm", "learning", "grad", "global", "loss"}


def _key_before(gap: str) -> str:
    """The longest name that ends the text."""
    for start in _KEY_START.finditer(gap):
        if key := _KEY.match(gap, start.start()):
            return " ".join(key[0].split(" ")[-6:]).strip(" .*")
    return ""


def _without_prose(key: str, tight: bool) -> str:
    """Drop leading words that belong to the sentence. `a b=1` names only `b`, unless `a` qualifies it."""
    *earlier, last = key.split(" ")
    kept = [last]
    while earlier and (word := earlier[-1].lower()) and (word in _QUALIFIERS if tight else word not in _FILLER):
        kept.insert(0, earlier.pop())
    return " ".join(kept)


def _contexts(prose: str) -> list[str]:
    """The splits that it names. A dotted word is a module."""
    return [found for word in _WORDS.findall(prose) if "." not in word[:-1] and (found := context_of(word)) is not None]


class _Reader:
    def __init__(self, text: str, found: Found) -> None:
        self.text, self.found = text, found
        self.doubtful: list[tuple[str, Number, tuple[int, int]]] = []  # readings only if the line is about training
        self.fractions: list[tuple[Number, Number]] = []
        self.waiting_key = ""  # of "loss at step 3: 0.5"
        self.prose: list[str] = []
        self.section, self.announced = "", False

    def in_section(self, name: str) -> str:
        """One line may turn to another split midway: "train: loss 1, acc 2 | val: loss 3, acc 4"."""
        own, announced = context_of(name), _contexts(_ABSENT.sub("", self.prose[-1]))
        previous = next(reversed(self.found.readings), "")
        if own and name.isalpha() and is_score(previous) and context_of(previous) == "":  # "loss train: 1, val: 2"
            return " ".join(word if context_of(word) is None else name for word in previous.split(" "))
        if self.found.readings and announced:
            self.section, self.announced = announced[-1], True
            self.prose[-1] = ""
        self.section = self.section if own is None else own
        needed = own is None and self.section and (self.announced or name in self.found.readings)
        return f"{self.section}/{name}" if needed else name

    def named(self, key: str, match: re.Match[str], explicit: bool, span: tuple[int, int]) -> None:
        found, number, total = self.found, *_numbers(match)
        if counter_named(key, found.step_key):
            if not match["unit"]:
                found.add(key, number, total)
            about = _AT_A_POSITION.match(key)
            self.waiting_key = about[1] if about and is_score(about[1]) else ""
        elif context_of(key) is not None and " " not in key and self.text[match.end() :].lstrip().startswith("["):
            found.set_epoch(number, total)  # "Train: 3 [ 50/1251]"
        elif context_of(key) is not None and total and not is_metric(key):
            self.fractions.append((number, total))  # "Test: [ 50/196]"
        else:
            unit = match["unit"] or (f"{match['scale']}B" if match["scale"] and "mem" in key.lower() else "")
            number = number._replace(factor=1.0) if unit and not match["unit"] else number
            name = self.in_section(f"{key} ({unit})" if unit else key)
            if total and (percent := _AS_PERCENT.match(self.text, match.end())):  # "Accuracy: 9017/10000 (90%)"
                number = Number.of(percent, 1)
            if explicit or is_metric(key.rsplit(" ", 1)[-1]) or key.lower().endswith("learning rate"):
                found.add(name, number, span=span)
            elif key.count(" ") < 4 and not total:
                self.doubtful.append((name, number, span))
            return
        self.prose.append(key)

    def unnamed(self, match: re.Match[str], gap: str, first: bool) -> int:
        """Gives where the number and what it has used of the text after it end."""
        number, total = _numbers(match)
        trailing = _TRAILING_KEY.match(self.text, match.end())
        if self.waiting_key and gap.strip() in (":", "=", "is"):
            self.found.add(self.waiting_key, number)
        elif total:
            self.fractions.append((number, total))
        elif (unit := match["unit"]) and not unit.endswith("B") and not gap.endswith("("):
            self.doubtful.append((unit if "/" in unit or unit[0] in "Tt" else f"time ({unit})", number, (0, 0)))
        elif trailing and is_metric(trailing[1]) and not gap.endswith("("):
            self.doubtful.append((trailing[1], number, (0, 0)))
            return trailing.end(1)
        elif match["value"].isdigit() and (gap.strip() == "][" or (first and not gap.strip(" \t\x1f[(#|"))):
            self.found.set_count("batch", -1, number, None)
        return match.end()

    def read(self) -> None:
        text, done = self.text, 0
        for match in _NUMBER.finditer(text):
            gap = text[max(done, match.start() - MAX_GAP_CHARS) : match.start()]
            tail = gap.rstrip(_SEPARATOR_CHARS)  # a separator begins at most a word before these
            reach = 32 if "(" in gap[-32:] else 8 if tail.endswith(("is", "was", "reached")) else 0
            separator = _SEPARATOR.search(gap, max(0, len(tail) - reach))
            assert separator  # it matches nothing at the end, at least
            explicit, before = bool(separator["sign"] or separator["verb"]), gap[: separator.start()]
            if match["value"][-1].isalpha() and not explicit and re.match(r" [a-z]", text[match.end() :]):
                continue  # "number of nan iterations"
            key = whole = _key_before(before)
            if timed := _IN_UNIT.search(key):
                key = f"{timed[1]} ({timed[2]})"
            elif key and not counter_named(key, self.found.step_key):
                tight = separator[0] == "=" or (not explicit and key.partition(" ")[0].lower() not in _QUALIFIERS)
                key = "" if key.rsplit(" ", 1)[-1].lower() in _FILLER else key
                key = _without_prose(key, tight and key.count(" ") > 1) if key and (tight or len(key) > 40) else key
            self.prose.append(text[done : match.start() - len(gap)] + before.removesuffix(key) + separator[0])
            if key and (explicit or separator[0].strip() != "(" or counter_named(whole)):
                end = match.start() - len(separator[0])
                self.named(key, match, explicit, (end - len(key), end))
                done = match.end()
            else:
                done = self.unnamed(match, gap, first=done == 0)
        self.prose.append(text[done:])

    def conclude(self) -> None:
        found = self.found
        if len(self.fractions) > 1 and "epoch" not in found.position:  # "[3/25][50/1583]"
            found.set_epoch(*self.fractions.pop(0))
        if self.fractions and "total" not in found.position and found.count != "step":
            found.set_count("batch", 0, *self.fractions[0])
        if found.position or any(map(is_score, found.readings)) or any(is_score(key) for key, *_ in self.doubtful):
            for key, number, span in self.doubtful:
                found.add(key, number, span=span)
        prose = " ".join(self.prose)
        found.prose += len(_WORDS.findall(prose))
        contexts = _contexts(prose)
        if found.context is None and contexts:
            found.context = contexts[0]


def _numbers(match: re.Match[str]) -> tuple[Number, Number | None]:
    total = Number.of(match, "total", 1000 if match["total_scale"] else 1) if match["total"] else None
    return Number.of(match, "value", SCALES.get(match["scale"], 1)), total


def find_pairs(text: str, found: Found) -> None:
    if (cells := _TWO_CELLS.fullmatch(text)) and re.fullmatch(VALUE, cells[2]):
        found.add(cells[1], Number.of(cells, 2), span=cells.span(1))
        return
    if both := _EPOCH_AND_BATCH.match(text):
        found.set_epoch(Number.of(both, 1), None)
        found.set_count("batch", -1, Number.of(both, 2), None)
    for glued in _GLUED_COUNTER.finditer(text):
        found.add(glued[1], Number.of(glued, 2), Number.of(glued, 3) if glued[3] else None)
    for glued in _NUMBER_FIRST.finditer(text):
        found.add(glued[2], Number.of(glued, 1))
    for pattern in (_GLUED_COUNTER, _NUMBER_FIRST, _DURATION):
        text = pattern.sub(lambda match: "\x1f" * len(match[0]), text)
    reader = _Reader(text, found)
    reader.read()
    reader.conclude()
