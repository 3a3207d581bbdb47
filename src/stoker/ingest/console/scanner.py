"""Read console text a block at a time, into sheets of readings and the lines that matter."""

import math
from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.ingest.console.asides import MAX_SAMPLE_LINES
from stoker.ingest.console.clock import Clock, filled
from stoker.ingest.console.echoes import Echoes
from stoker.ingest.console.plan import NO_HEAD, Field
from stoker.ingest.console.rows import Planner, Rows
from stoker.ingest.console.terminal import MAX_LINE_CHARS, Block, blocks
from stoker.ingest.console.torn import torn_chars
from stoker.ingest.options import Options
from stoker.ingest.sheet import Form, Scan, Unread
from stoker.record import scripts
from stoker.record.history import Floats, Ints, Line, line_of, source_and_line
from stoker.record.keeper import LineKeeper

MAX_UNREAD_SHAPES = 5000
_GAPS_A_BLOCK = 64
_EXAMPLE_CHARS = 400

Mask = NDArray[np.bool_]


class Scanner:
    def __init__(self, options: Options) -> None:
        self.scan, self._options = Scan(), options
        self._planner: Planner | None = None
        self._unread: dict[str, Unread] = {}
        self._keeper, self._clock = LineKeeper(), Clock()
        self._sample_lines_left = 0
        self._recent: list[str] = []
        self._echoes = Echoes()

    def _lines(self, block: Block) -> list[str]:
        lines = block.text.split("\n")
        if max(map(len, lines)) > MAX_LINE_CHARS:
            self.scan.skipped.append(f"all but the first {MAX_LINE_CHARS:,} characters of a line")
            lines = [line[:MAX_LINE_CHARS] for line in lines]
        if block.unterminated and (torn := torn_chars(lines[-1], self._recent)):
            lines[-1] = lines[-1][:-torn]
            number = source_and_line(int(block.places[-1]))[1]
            self.scan.skipped.append(f"the last number of line {number}, which is cut short")
        self._recent = [line for line in (self._recent + lines[-8:])[-8:] if len(line) < 2000]
        return lines

    def _samples(self, rows: Rows) -> Mask:
        """Which lines a model wrote: those with a label, and those from a heading to the log's next own line."""
        index = np.arange(len(rows.which))
        carried = self._sample_lines_left - MAX_SAMPLE_LINES - 1
        opened = np.maximum.accumulate(np.where(rows.flags(lambda plan: plan.opens_sample), index, carried))
        ended = np.maximum.accumulate(np.where(rows.flags(lambda plan: plan.ends_sample), index, carried - 1))
        left = np.where(ended <= opened, opened + MAX_SAMPLE_LINES - index, -1)
        self._sample_lines_left = max(0, int(left[-1]))
        inside: Mask = (left >= 0) & (opened < index)
        return inside | rows.flags(lambda plan: plan.is_sample)

    def _times_and_ranks(self, rows: Rows, places: Ints, samples: Mask, known: Floats | None) -> tuple[Floats, Floats]:
        """The last time shown up to each line, unless its time is `known`, and its rank."""
        scan = self.scan
        own, ranks = np.full(len(places), np.nan), np.full(len(places), np.nan)
        if len(headed := np.flatnonzero(rows.flags(lambda plan: plan.head is not NO_HEAD) & ~samples)):
            parts = rows.gather(headed, {n: plan.head for n, plan in enumerate(rows.plans) if plan.head is not NO_HEAD})
            ranks[headed] = np.where((parts[:, -1] >= 0) & (parts[:, -1] < 2**31), parts[:, -1], np.nan)
            if (stamped := np.isfinite(parts[:, 3])).any():
                own[headed[stamped]] = self._clock.seconds(parts[stamped, :-1])
        own = own if known is None else known
        times = filled(own, scan.last_time)
        if np.isfinite(own).any():
            before = np.append(scan.last_time, times[:-1])
            waits = np.nan_to_num(times - before)
            longest = [row for row in np.argsort(-waits)[:_GAPS_A_BLOCK].tolist() if waits[row] > 0]
            scan.gaps += [(int(places[row]), float(before[row]), float(times[row])) for row in longest]
            scan.first_time = float(own[np.isfinite(own)][0]) if np.isnan(scan.first_time) else scan.first_time
            scan.last_time, scan.last_stamp = float(times[-1]), int(places[np.isfinite(own)][-1])
        return times, ranks

    def _collect_readings(self, rows: Rows, places: Ints, lines: list[str], samples: Mask, heads: Floats) -> None:
        plans_of: dict[Form, dict[int, tuple[Field, ...]]] = {}
        form_of = np.full(len(rows.plans), -1)
        for number, plan in enumerate(rows.plans):
            if plan.form:
                plans_of.setdefault(plan.form, {})[number] = plan.fields
        for number, fields_of in enumerate(plans_of.values()):
            form_of[list(fields_of)] = number
        forms = np.where(samples, -1, form_of[rows.which])
        order = np.argsort(forms, kind="stable")
        edges = np.searchsorted(forms[order], np.arange(len(plans_of) + 1))
        for number, (form, fields_of) in enumerate(plans_of.items()):
            chosen = order[edges[number] : edges[number + 1]]
            if len(chosen) and (sheet := self.scan.sheet(form, lines[chosen[0]].strip()[:_EXAMPLE_CHARS])):
                values = rows.gather(chosen, fields_of)
                values[:, 4] = values[:, 4:7].sum(1)  # the parts of the elapsed time make room for time and rank
                values[:, 5:7] = heads[chosen]
                sheet.extend(places[chosen], values)

    def _note_unread(self, rows: Rows, places: Ints, lines: list[str]) -> None:
        found = np.unique(rows.which, return_index=True, return_counts=True)
        for number, row, count in zip(*(column.tolist() for column in found), strict=True):
            plan = rows.plans[number]
            if not plan.form and plan.width > sum(slot >= 0 for slot, _ in plan.head):
                if known := self._unread.get(plan.skeleton):
                    self._unread[plan.skeleton] = known._replace(lines=known.lines + count)
                elif len(self._unread) < MAX_UNREAD_SHAPES:
                    self._unread[plan.skeleton] = Unread(count, int(places[row]), lines[row].strip()[:_EXAMPLE_CHARS])

    def feed(self, block: Block, known_times: Floats | None = None) -> None:
        if block.text.isspace():
            return
        lines, places = self._lines(block), block.places
        self._planner = self._planner or Planner(self._options, block.text[-100_000:])
        rows = self._planner.rows(lines)
        samples = self._samples(rows)
        times, ranks = self._times_and_ranks(rows, places, samples, known_times)
        self._echoes.feed(block.text, lines, places)
        self._collect_readings(rows, places, lines, samples, np.column_stack((times, ranks)))
        self._note_unread(rows, places, lines)
        self.scan.resumes += places[rows.flags(lambda plan: plan.resumes) & ~samples].tolist()

        def line_at(row: int) -> Line:
            time, rank = float(times[row]), float(ranks[row])
            known = (None if math.isnan(time) else time, None if math.isnan(rank) else int(rank))
            return Line(lines[row].rstrip(), int(places[row]), *known)

        notable = rows.flags(lambda plan: plan.notable)
        for row in np.flatnonzero(notable & ~samples).tolist():
            self._keeper.add(line_at(row))
        if every_line := self._options.every_line:
            bars = rows.flags(lambda plan: plan.form and "bar" in plan.form.counter) & ~notable
            shown = np.flatnonzero([bool(line.strip()) for line in lines])
            redrawn = bars[shown] & np.append(np.diff(line_of(places[shown])) == 0, False)[: len(shown)]
            for row in shown[~redrawn].tolist():
                every_line(line_at(row), bool(samples[row]))

    def read(self, texts: Iterable[str], source: int) -> Scan:
        for block in blocks(texts, source, self.scan.skipped):
            self.feed(block)
        return self.finish()

    def finish(self) -> Scan:
        scan = self.scan
        self._echoes.close()
        if self._echoes.found:
            scan.facts[scripts.TOPIC] = msgspec.to_builtins(self._echoes.found)
        scan.lines, scan.unread = self._keeper.lines(), list(self._unread.values())
        scan.skipped += self._keeper.losses()
        return scan
