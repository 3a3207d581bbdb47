"""Metrics events to arrays, in bulk."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from stoker.record.events import Metrics, System
from stoker.record.history import Floats, place
from stoker.web.cache import tracks

METRICS_LINE = b'{"event":"metrics",'
_ABSENT_BITS = 0x7FF8_0000_0000_0001  # a NaN that no reading is
_ABSENT = struct.unpack("d", struct.pack("q", _ABSENT_BITS))[0]
_LEAST_BULK_LINES = 500
_FLOAT_BYTES = 9  # in MessagePack: a marker, and the number


@lru_cache(maxsize=8)
def _bulk_decoder(keys: tuple[str, ...]) -> "msgspec.json.Decoder[Any]":
    names = {f"f{index}": key for index, key in enumerate(keys)}
    values = msgspec.defstruct(
        "Values", [(name, float, _ABSENT) for name in names], rename=names, forbid_unknown_fields=True, gc=False
    )
    fields = [("values", values), ("time", float), ("step", float, np.nan)]
    return msgspec.json.Decoder(msgspec.defstruct("Row", fields, gc=False), strict=False)  # type: ignore[arg-type]


def _table(lines: list[bytes], keys: tuple[str, ...]) -> Floats:
    """A row for each key, then the times and the steps.

    With every field a float, each event has the same length in MessagePack, so NumPy can read the numbers from that and
    no Python code runs for any of them.
    """
    events = _bulk_decoder(keys).decode_lines(b"\n".join(lines))
    packed, end, ends = msgspec.msgpack.encode(events), len(msgspec.msgpack.encode(events[0])), []
    width, head = end, len(packed) - len(lines) * end
    if len(events) != len(lines):
        raise ValueError("two events share a line")
    for name in ("step", "time", *reversed(keys)):
        ends.append(end)
        end -= _FLOAT_BYTES + len(msgspec.msgpack.encode(name))
    return np.array([np.ndarray(len(lines), ">f8", packed, head + end - 8, width) for end in reversed(ends)], float)


class Readings:
    """Of one file. `keys` are those that the run is known to log."""

    def __init__(self, source: int, keys: list[str]) -> None:
        self._source, self._keys = source, dict.fromkeys(keys)
        self.knows_keys = bool(keys)
        self._cells: dict[tuple[bool, tuple[str, ...]], list[Any]] = defaultdict(list)
        self._parts: dict[tuple[str, bool], list[Floats]] = defaultdict(list)

    def add(self, event: Metrics | System, line: int) -> None:
        cells = self._cells[type(event) is System, tuple(event.values)]
        cells += event.values.values()
        cells += (event.time, event.step, line)

    def add_all(self, lines: list[bytes], numbers: list[int]) -> bool:
        """False if they must be added one by one: a line is damaged, a key is new, or most keys are mostly absent."""
        self._keys |= {key: None for of_system, keys in self._cells if not of_system for key in keys}
        if len(lines) < _LEAST_BULK_LINES or len(self._keys) > 4 * lines[-1].count(b'":'):
            return False
        try:
            *columns, times, steps = _table(lines, tuple(self._keys))
        except (msgspec.DecodeError, ValueError, RecursionError):
            return False
        places = place(self._source, 0) | np.array(numbers) << 20
        for key, values in zip(self._keys, columns, strict=True):
            if (present := values.view(np.int64) != _ABSENT_BITS).any():
                readings = tracks.stacked(values, steps, times, places)
                self._parts[key, False].append(readings if present.all() else readings[:, present])
        return True

    def by_key(self) -> Iterator[tuple[tuple[str, bool], Floats]]:
        """With each key, whether it is of the system."""
        for (of_system, keys), cells in self._cells.items():
            *columns, times, steps, lines = np.array(cells, np.float64).reshape(-1, len(keys) + 3).T
            places = place(self._source, 0) | lines.astype(np.int64) << 20
            for key, values in zip(keys, columns, strict=True):
                self._parts[key, of_system].append(tracks.stacked(values, steps, times, places))
        for name, parts in self._parts.items():
            places = tracks.places_of(joined := np.hstack(parts))
            yield name, joined if (places[1:] > places[:-1]).all() else joined[:, np.argsort(places, kind="stable")]
