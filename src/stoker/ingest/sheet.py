"""Readings as the readers hand them over: one sheet of columns for each form of line or record."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.ingest.counters import counter_named
from stoker.record.events import Outcome
from stoker.record.history import Floats, Ints, Line

MAX_KEYS = 10_000
MAX_FORMS = 20_000

# A step is named as one. A batch is any other count. A mean bar shows the epoch's running mean, as Keras's does.
CountKind = Literal["", "step", "batch", "bar", "mean-bar"]
POSITION = ("count", "total", "epoch", "epochs", "elapsed")
COLUMNS = (*POSITION, "time", "rank")  # every sheet has these before its readings


class Form(NamedTuple):
    keys: tuple[str, ...]
    counter: CountKind = ""
    has_epoch: bool = False
    context: str = ""  # "val" or "test" where the line says that it is about an evaluation
    stamped: bool = False  # the line shows its own time
    structured: bool = False  # from a file that holds nothing but readings, so no key is doubted


def compact(column: NDArray[Any]) -> NDArray[Any]:
    """A column of one value takes no memory."""
    bits = column.view(np.int64)
    return np.broadcast_to(column[0], len(column)) if len(column) and (bits == bits[0]).all() else column.copy()


def concatenated(parts: list[NDArray[Any]]) -> NDArray[Any]:
    if len(parts) == 1:
        return parts[0]
    if all(part.strides == (0,) or len(part) == 1 for part in parts) and len({p[:1].tobytes() for p in parts}) == 1:
        return np.broadcast_to(parts[0][0], sum(map(len, parts)))
    return np.concatenate(parts)


class Sheet:
    def __init__(self, form: Form, example: str = "") -> None:
        self.form, self.example = form, example
        self._parts: list[list[NDArray[Any]]] = [[] for _ in range(1 + len(COLUMNS) + len(form.keys))]

    def extend(self, places: Ints, rows: NDArray[np.float64]) -> None:
        """Rows hold the `COLUMNS` and then a value for each key."""
        for parts, column in zip(self._parts, (places, *rows.T), strict=True):
            parts.append(compact(column))

    def _whole(self, index: int) -> NDArray[Any]:
        self._parts[index] = [concatenated(self._parts[index])]
        return self._parts[index][0]

    @property
    def places(self) -> Ints:
        return self._whole(0)

    def column(self, name: str) -> NDArray[np.float64]:
        return self._whole(1 + COLUMNS.index(name))

    def values(self, key: str) -> NDArray[np.float64]:
        return self._whole(1 + len(COLUMNS) + self.form.keys.index(key))


class Unread(NamedTuple):
    """Lines of one shape that hold numbers and gave no reading."""

    lines: int
    place: int
    example: str


@dataclass
class Scan:
    """All that was found in one stream of text or records, before the stream is considered as a whole."""

    sheets: dict[Form, Sheet] = field(default_factory=dict)
    lines: list[Line] = field(default_factory=list)
    resumes: list[int] = field(default_factory=list)  # places of lines that speak of resuming
    gaps: list[tuple[int, float, float]] = field(default_factory=list)  # place, and the times before and at it
    first_time: float = math.nan
    last_time: float = math.nan
    last_stamp: int = -1  # the place of the line that showed the last time
    outcome: Outcome = "unknown"
    config: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)  # by topic
    files: dict[str, str] = field(default_factory=dict)  # of a recording, by their names
    unread: list[Unread] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def sheet(self, form: Form, example: str = "") -> Sheet | None:
        if form not in self.sheets:
            if len(self.sheets) >= MAX_FORMS:
                if (note := f"readings in lines of a new form, past the limit of {MAX_FORMS:,}") not in self.skipped:
                    self.skipped.append(note)
                return None
            self.sheets[form] = Sheet(form, example)
        return self.sheets[form]


class Records:
    """Collects a structured file's records, each a mapping of keys to numbers, into a scan's sheets."""

    def __init__(self, scan: Scan, step_key: str | None) -> None:
        self._scan, self._step_key = scan, step_key
        self._layouts: dict[tuple[str, tuple[str, ...]], tuple[Form, str | None, str | None]] = {}
        self._held: dict[Form, tuple[array[int], array[float]]] = {}
        self._size = 0

    def _layout(self, keys: tuple[str, ...], context: str) -> tuple[Form, str | None, str | None]:
        claims = {key: claim for key in keys if (claim := counter_named(key, self._step_key))}
        counts = [key for key in claims if claims[key][0] != "epoch"]
        count = max(counts, key=lambda key: (claims[key][0] == "step", claims[key][1]), default=None)
        epoch = next((key for key in claims if claims[key][0] == "epoch"), None)
        readings = tuple(key for key in keys if key not in claims)[:MAX_KEYS]
        kind: CountKind = "" if count is None else "step" if claims[count][0] == "step" else "batch"
        return Form(readings, kind, epoch is not None, context, stamped=True, structured=True), count, epoch

    def add(self, where: int, values: Mapping[str, float], time: float = math.nan, context: str = "") -> None:
        identity = (context, tuple(values))
        if identity not in self._layouts:
            self._layouts[identity] = self._layout(identity[1], context)
        form, count, epoch = self._layouts[identity]
        places, rows = self._held.setdefault(form, (array("q"), array("d")))
        places.append(where)
        nan = math.nan
        rows.extend((values[count] if count else nan, nan, values[epoch] if epoch else nan, nan, nan, time, nan))
        rows.extend([values[key] for key in form.keys])
        self._saw(time)
        self._size += len(COLUMNS) + len(values)
        if self._size > 1 << 20:
            self.flush()

    def _saw(self, time: float) -> None:
        if math.isfinite(time):  # NaN, with which both begin, loses every comparison
            self._scan.first_time = min(time, self._scan.first_time)
            self._scan.last_time = max(time, self._scan.last_time)

    def add_columns(self, places: Ints, columns: Mapping[str, Floats], times: Floats) -> None:
        """Many records with the same keys."""
        self.flush()
        form, count, epoch = self._layout(tuple(columns), "")
        unknown = np.full(len(places), np.nan)
        position = (columns[count] if count else unknown, unknown, columns[epoch] if epoch else unknown)
        if sheet := self._scan.sheet(form):
            readings = (columns[key] for key in form.keys)
            sheet.extend(places, np.array([*position, unknown, unknown, times, unknown, *readings]).T)
        self._saw(float(times[0]))
        self._saw(float(times[-1]))

    def add_at_step(self, where: int, values: Mapping[str, float], step: float, time: float, context: str = "") -> None:
        """For formats whose step is a field of its own. A counter that was logged as a scalar says nothing new."""
        if readings := {key: value for key, value in values.items() if not counter_named(key)}:
            self.add(where, {self._step_key or "step": step} | readings, time, context)

    def flush(self) -> None:
        for form, (places, rows) in self._held.items():
            if sheet := self._scan.sheet(form):
                sheet.extend(np.frombuffer(places, np.int64), np.frombuffer(rows).reshape(len(places), -1))
        self._held, self._layouts, self._size = {}, {}, 0
