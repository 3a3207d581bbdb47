"""What the finders see in one line."""

from dataclasses import dataclass, field

from stoker.ingest.console.numerals import Number
from stoker.ingest.counters import counter_named
from stoker.ingest.sheet import CountKind
from stoker.record.meaning import TEST, TRAINING, VALIDATION, words

MAX_KEY_CHARS = 200
_LABELS = {"v_num", "best", "top", "pid", "seed", "local_rank"}
_SPLIT_KEYS = {"mode", "split", "phase", "stage", "set", "subset", "type", "kind", "event", "prefix", "dataset"}


def context_of(text: str) -> str | None:
    """ "val" or "test" if the text names such a split, "" if it names training, and None if it names neither."""
    found = words(text)
    if not VALIDATION.isdisjoint(found):
        return "val"
    return "test" if not TEST.isdisjoint(found) else "" if not TRAINING.isdisjoint(found) else None


def split_named(key: str, value: str) -> str | None:
    """The context that a field such as `mode: val` gives its record."""
    return context_of(value) if key.lower() in _SPLIT_KEYS and len(value) < 24 else None


@dataclass
class Found:
    line: str
    step_key: str | None = None
    readings: dict[str, Number] = field(default_factory=dict)
    position: dict[str, Number] = field(default_factory=dict)  # by the names in `sheet.POSITION`
    elapsed: list[Number] = field(default_factory=list)  # parts that sum to a bar's seconds
    count: CountKind = ""
    context: str | None = None
    stamp: dict[str, Number | float] = field(default_factory=dict)
    rank: Number | None = None
    key_spans: list[tuple[int, int]] = field(default_factory=list)
    prose: int = 0  # words that belong to no key
    in_dict: bool = False
    _claim: int = -2

    def set_count(self, kind: CountKind, claim: int, number: Number, total: Number | None) -> None:
        if claim > self._claim and float(self.line[number.start : number.end]) * number.factor % 1 == 0:
            self.count, self._claim = kind, claim
            self.position.pop("total", None)
            self.position |= {"count": number} | ({"total": total} if total else {})

    def set_epoch(self, number: Number, total: Number | None) -> None:
        if "epoch" not in self.position:
            self.position |= {"epoch": number} | ({"epochs": total} if total else {})

    def add(self, key: str, number: Number, total: Number | None = None, span: tuple[int, int] | None = None) -> None:
        """File a named number as a counter or as a reading. `span` is where its name stands."""
        if claim := counter_named(key, self.step_key):
            if claim[0] == "epoch":
                self.set_epoch(number, total)
            else:
                self.set_count(claim[0], claim[1] if claim[0] == "step" else -1, number, total)
        elif key.lower() in ("rank", "global_rank"):
            self.rank = number
        elif len(key) <= MAX_KEY_CHARS and key not in _LABELS and any(map(str.isalpha, key)):
            self.readings.setdefault(key, number)
            self.key_spans += [span] if span else []
