"""A run in memory, whatever its source. The doctor and `export` read nothing else."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.record.events import File, Lineage, Media, Note, Outcome, Span

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
NO_RANK = -1
_BATCH = 1 << 16
MAX_PIECE = (1 << 20) - 1
FIRST_DATED_TIME = 3e8  # in 1979. A smaller time comes from a log that shows no year, and only its differences count


def place(source: int, line: int, piece: int = 0) -> int:
    """A file, a line in it and a redraw of that line as one number, which sorts in reading order."""
    return source << 50 | line << 20 | piece


def source_and_line(where: int) -> tuple[int, int]:
    return where >> 50, where >> 20 & (1 << 30) - 1


def source_of(places: Ints) -> Ints:
    return places >> 50


def line_of(places: Ints) -> Ints:
    return places >> 20 & (1 << 30) - 1


def taken(column: NDArray[Any], which: Any) -> NDArray[Any]:
    """`column[which]`, where a constant column stays one value in memory."""
    if column.strides == (0,) and len(column) and not isinstance(which, slice):
        which = np.asarray(which)
        return np.broadcast_to(column[0], int(which.sum()) if which.dtype == bool else len(which))
    part: NDArray[Any] = column[which]
    return part


@dataclass(frozen=True)
class Series:
    """The readings of one metric, in the order in which they were made. An unknown step or time is NaN."""

    values: Floats
    steps: Floats
    times: Floats
    attempts: Ints
    ranks: Ints
    places: Ints

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, which: Any) -> "Series":
        return Series(*(taken(getattr(self, column.name), which) for column in fields(self)))

    @staticmethod
    def joined(parts: Sequence["Series"]) -> "Series":
        return Series(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(Series)))

    def across_files(self) -> "Series":
        """The readings of files that ranks wrote side by side, in the order of their steps."""
        if not len(self) or self.ranks.min() == self.ranks.max() or len(np.unique(source_of(self.places))) == 1:
            return self
        progress = self.steps if np.isfinite(self.steps).all() else line_of(self.places)
        return self[np.lexsort((self.places, progress, self.attempts))]

    def without_rank_repeats(self) -> "Series":
        """A reading that several ranks repeat counts once. One rank's second reading at a step stays."""
        if not len(self) or self.ranks.min() == self.ranks.max():
            return self
        identity = [column.view(np.int64) for column in (self.values, self.steps, self.attempts)]
        order = np.lexsort(identity)
        begins_group = np.append(True, np.any([np.diff(column[order]) != 0 for column in identity], axis=0))
        first_rank = self.ranks[order][begins_group][np.cumsum(begins_group) - 1]
        return self[np.sort(order[self.ranks[order] == first_rank])]

    def by_attempt(self) -> list[slice]:
        edges = [0, *(np.flatnonzero(self.attempts[1:] != self.attempts[:-1]) + 1).tolist(), len(self)]
        return [slice(begin, end) for begin, end in pairwise(edges) if begin < end]

    def latest(self) -> "Series":
        """Where attempts cover the same steps, the later attempt's readings."""
        keep = np.ones(len(self), bool)
        resumed_at = np.inf
        for rows in reversed(self.by_attempt()):
            keep[rows] = ~(self.steps[rows] >= resumed_at)
            resumed_at = np.fmin(resumed_at, np.fmin.reduce(self.steps[rows]))
        return self if keep.all() else self[keep]


def in_order(series: dict[str, Series]) -> Iterator[tuple[str, float, float, float, int, int, int]]:
    """Every reading as it was written: its key, and then its entry in each column of a `Series`."""
    if not series:
        return
    keys = np.array(list(series), object)
    key_of = np.repeat(np.arange(len(keys)), [len(one) for one in series.values()])
    merged = Series.joined(list(series.values()))
    order = np.lexsort((merged.places, merged.attempts))
    for begin in range(0, len(order), _BATCH):
        part = merged[chosen := order[begin : begin + _BATCH]]
        columns = (keys[key_of[chosen]], *(getattr(part, column.name) for column in fields(part)))
        yield from zip(*(column.tolist() for column in columns), strict=True)


class Line(NamedTuple):
    """A line of console text."""

    text: str
    place: int
    time: float | None = None
    rank: int | None = None
    attempt: int = 1
    repeats: int = 1  # how many like lines it stands for


@dataclass
class Life:
    """One rank's part in an attempt."""

    start: float | None = None
    end: float | None = None
    outcome: Outcome = "unknown"
    spans: list[Span] = field(default_factory=list)


@dataclass
class Attempt:
    """One start or resume."""

    number: int
    start: float | None = None
    end: float | None = None
    outcome: Outcome = "unknown"
    reason: str = ""
    status: int | None = None
    hung_s: float | None = None  # for how long it has been stuck, if it runs and is
    spans: list[Span] = field(default_factory=list)  # of its lowest rank, since ranks run side by side
    lives: dict[int, Life] = field(default_factory=dict)  # by the rank of their files


class PlacedNote(NamedTuple):
    note: Note
    place: int
    rank: int
    attempt: int


class Wait(NamedTuple):
    """In a scheduler's queue."""

    start: float
    end: float
    job: str
    places: list[int]


class Requeue(NamedTuple):
    attempt: int  # that it followed
    cause: str
    text: str
    place: int


@dataclass
class History:
    name: str
    sources: list[str] = field(default_factory=list)
    series: dict[str, Series] = field(default_factory=dict)
    attempts: list[Attempt] = field(default_factory=list)
    notes: list[PlacedNote] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)  # by topic
    system: dict[str, Series] = field(default_factory=dict)
    attachments: list[Media | File | Lineage] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    requeues: list[Requeue] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # what could not be read, in words
    quote: Callable[[Iterable[int]], dict[int, str]] = lambda places: {}  # the text at each of these places
    from_log: bool = False  # read from somebody's log, not recorded as it ran
