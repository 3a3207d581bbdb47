"""A run in memory, whatever its source. The doctor and `export` read nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.record.events import Note, Outcome, Span

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
NO_RANK = -1


def place(source: int, line: int) -> int:
    """A file and a line in it as one number, which sorts in reading order."""
    return source << 32 | line


def source_and_line(where: int) -> tuple[int, int]:
    return where >> 32, where & 0xFFFFFFFF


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
        return Series(*(getattr(self, column.name)[which] for column in fields(self)))

    @staticmethod
    def joined(parts: Sequence["Series"]) -> "Series":
        return Series(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(Series)))

    def without_rank_repeats(self) -> "Series":
        """A reading that several ranks repeat counts once. One rank's second reading at a step stays."""
        if not len(self) or self.ranks.min() == self.ranks.max():
            return self
        identity = [column.view(np.int64) for column in (self.values, self.steps, self.attempts)]
        order = np.lexsort(identity)
        begins_group = np.append(True, np.any([np.diff(column[order]) != 0 for column in identity], axis=0))
        first_rank = self.ranks[order][begins_group][np.cumsum(begins_group) - 1]
        return self[np.sort(order[self.ranks[order] == first_rank])]

    def latest(self) -> "Series":
        """Where attempts cover the same steps, the later attempt's readings."""
        keep = np.ones(len(self), bool)
        for attempt in np.unique(self.attempts)[1:]:
            first_step = np.fmin.reduce(self.steps[self.attempts == attempt])
            keep &= ~((self.attempts < attempt) & (self.steps >= first_step))
        return self if keep.all() else self[keep]


class Line(NamedTuple):
    """A line of console text."""

    text: str
    place: int
    time: float | None = None
    rank: int | None = None
    attempt: int = 1


@dataclass
class Attempt:
    """One start or resume."""

    number: int
    start: float | None = None
    end: float | None = None
    outcome: Outcome = "unknown"
    reason: str = ""
    spans: list[Span] = field(default_factory=list)  # of its lowest rank, since ranks run side by side


class PlacedNote(NamedTuple):
    note: Note
    place: int
    rank: int
    attempt: int


@dataclass
class History:
    name: str
    sources: list[str] = field(default_factory=list)
    series: dict[str, Series] = field(default_factory=dict)
    attempts: list[Attempt] = field(default_factory=list)
    notes: list[PlacedNote] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # what could not be read, in words
    quote: Callable[[int], str] = lambda where: ""  # the text at a place
