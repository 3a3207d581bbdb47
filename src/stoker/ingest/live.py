"""Readings from output that is still being written."""

from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from stoker.ingest.console.scanner import Scanner
from stoker.ingest.console.terminal import Splitter
from stoker.ingest.options import Options
from stoker.ingest.whole.assembly import assemble
from stoker.ingest.whole.track import Family

_SETTLE_S = 1.0  # a bar may draw a step again with a newer loss, or show the step of the line above it
_YOUNG_S, _YOUNG_READINGS = 5.0, 3  # the first readings of a key wait for more, which may show what their steps are


class LiveReading(NamedTuple):
    time: float
    step: int | None
    values: dict[str, float]


class LiveReader:
    """What a key is called, and what was handed out, stay as they are when later lines change the picture."""

    def __init__(self, options: Options) -> None:
        self._options, self._scanner, self._splitter = options, Scanner(options), Splitter(0)
        self._arrival_places, self._arrival_times = array("q"), array("d")
        self._names: dict[tuple[Family, str], str] = {}
        self._reached: dict[str, int] = {}

    def feed(self, pieces: list[tuple[float, str]]) -> None:
        """Text that ends at a line's end or a carriage return, each piece with the time at which it came."""
        blocks = [self._splitter.split(text) for _, text in pieces]
        self._arrival_places.extend(int(block.places[-1]) for block in blocks)
        self._arrival_times.extend(time for time, _ in pieces)
        if blocks:
            text, places = "\n".join(block.text for block in blocks), np.concatenate([block.places for block in blocks])
            with np.errstate(all="ignore"):
                self._scanner.feed(blocks[0]._replace(text=text, places=places))

    def _name(self, family: Family, key: str, proposed: str) -> str:
        if (family, key) not in self._names:
            taken = set(self._names.values())
            names = (proposed if copy == 1 else f"{proposed} ({copy})" for copy in range(1, len(taken) + 2))
            self._names[family, key] = next(name for name in names if name not in taken)
        return self._names[family, key]

    def new_readings(self, now: float | None) -> list[LiveReading]:
        """Those not handed out before. `now` is None once the output has ended."""
        with np.errstate(all="ignore"):
            assembly = assemble(self._scanner.scan, self._options)
        arrival_places, arrival_times = np.array(self._arrival_places), np.array(self._arrival_times)
        owners = {name: (track.family, key) for track in assembly.tracks for key, name in track.names.items()}
        rows: dict[tuple[int, float, int | None], dict[str, float]] = defaultdict(dict)
        for proposed, series in assembly.series.items():
            name = self._name(*owners[proposed], proposed) if proposed in owners else proposed
            new = series[int(np.searchsorted(series.places, self._reached.get(name, -1), "right")) :]
            times = arrival_times[np.searchsorted(arrival_places, new.places)]
            young = name not in self._reached and len(series) < _YOUNG_READINGS
            ripe = len(new) if now is None else int(np.searchsorted(times, now - (_YOUNG_S if young else _SETTLE_S)))
            for where, time, step, value in zip(
                *(c[:ripe].tolist() for c in (new.places, times, new.steps, new.values)), strict=True
            ):
                rows[where, time, int(step) if abs(step) < 1e18 else None][name] = value
                self._reached[name] = where
        return [
            LiveReading(time, step, values)
            for (_, time, step), values in sorted(rows.items(), key=lambda row: row[0][0])
        ]
