"""A track holds the readings that the same lines carry, such as a loss and the rate beside it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.ingest.sheet import COLUMNS, MAX_KEYS, CountKind, Scan, Sheet, concatenated
from stoker.record.history import Floats, Ints, taken

Mask = NDArray[np.bool_]


class Family(NamedTuple):
    """A key means one thing within a family. `loss` on an epoch's summary is not the `loss` of a step."""

    context: str
    counter: CountKind
    by_epoch: bool  # it has an epoch and no finer count


@dataclass(eq=False)
class Track:
    family: Family
    sheets: list[Sheet]
    places: Ints
    columns: dict[str, Floats]  # the sheets' `COLUMNS`, and later `step` and `order`
    values: dict[str, Floats]
    names: dict[str, str] = field(default_factory=dict)  # of each key in the history
    cut_short: bool = False  # a last pass that did not end was dropped
    repeats: int = 0  # rows dropped as redraws or as other ranks' copies

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, name: str) -> Floats:
        return self.columns[name]

    def knows(self, name: str) -> bool:
        return name in self.columns and not np.isnan(self.columns[name]).all()

    @property
    def structured(self) -> bool:
        return self.sheets[0].form.structured

    @property
    def own_epoch(self) -> bool:
        return any(sheet.form.has_epoch for sheet in self.sheets)

    def unknown(self) -> Floats:
        return np.broadcast_to(np.nan, len(self))

    def select(self, which: Any) -> None:
        self.places = self.places[which]
        for group in (self.columns, self.values):
            group.update({name: taken(column, which) for name, column in group.items()})

    def drop_repeats(self, keep: Mask) -> None:
        if not keep.all():
            self.repeats += int((~keep).sum())
            self.select(keep)


def _track(family: Family, sheets: list[Sheet], keys: list[str]) -> Track:
    places = concatenated([sheet.places for sheet in sheets])
    columns = {name: concatenated([sheet.column(name) for sheet in sheets]) for name in COLUMNS}
    track = Track(family, sheets, places, columns, {key: concatenated([s.values(key) for s in sheets]) for key in keys})
    if len(sheets) > 1:
        track.select(np.argsort(places, kind="stable"))
    if (np.abs(columns["count"]) > 1e15).any():
        columns["count"] = np.where(np.abs(columns["count"]) > 1e15, np.nan, columns["count"])
    return track


def tracks_of(scan: Scan) -> list[Track]:
    """In the order of their first lines. Lines that only say where the run is make tracks without values."""
    sheets_of: dict[tuple[Family, str | float], list[Sheet]] = defaultdict(list)
    for form, sheet in scan.sheets.items():
        family = Family(form.context, form.counter, form.has_epoch and not form.counter)
        for key in form.keys or [float(form.has_epoch)]:
            sheets_of[family, key].append(sheet)
    if len(sheets_of) > MAX_KEYS:
        scan.skipped.append(f"the rarest {len(sheets_of) - MAX_KEYS:,} keys, past the limit of {MAX_KEYS:,}")
        commonest = sorted(sheets_of, key=lambda name: -sum(len(sheet.places) for sheet in sheets_of[name]))
        sheets_of = {name: sheets_of[name] for name in commonest[:MAX_KEYS]}
    groups: dict[tuple[Family, tuple[Sheet, ...]], list[str]] = defaultdict(list)
    for (family, name), sheets in sheets_of.items():
        groups[family, tuple(sheets)] += [name] if isinstance(name, str) else []
    return sorted(
        (_track(family, list(sheets), keys) for (family, sheets), keys in groups.items()), key=lambda t: t.places[0]
    )


def last_before(places: Ints, marks: Ints, values: Floats) -> Floats:
    """For each place, the value of the last mark at or before it."""
    found: Floats = np.append(np.nan, values)[np.searchsorted(marks, places, "right")]
    return found


def merged(tracks: list[Track], column: str) -> tuple[Ints, Floats]:
    """The places at which any of the tracks knows a column, and its values there."""
    places = concatenated([track.places for track in tracks] or [np.empty(0, np.int64)])
    values = concatenated([track[column] for track in tracks] or [np.empty(0)])
    known = np.flatnonzero(~np.isnan(values))
    known = known[np.argsort(places[known], kind="stable")]
    return places[known], values[known]


def distinct(values: Floats) -> int:
    """How many different numbers there are, counted among the first and a spread of the rest."""
    sample = np.append(values[:1000], values[:: len(values) // 1000 + 1])
    return len(np.unique(sample[~np.isnan(sample)]))
