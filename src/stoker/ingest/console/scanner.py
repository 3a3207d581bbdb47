"""Read console text a block at a time: study each new skeleton, and gather the numbers of the rest in bulk."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stoker.ingest.console import numerals
from stoker.ingest.console.asides import MAX_SAMPLE_LINES
from stoker.ingest.console.clock import Clock, filled
from stoker.ingest.console.plan import Field, Plan, study
from stoker.ingest.console.tables import Header
from stoker.ingest.console.terminal import MAX_LINE_CHARS, Block, blocks
from stoker.ingest.options import Options
from stoker.ingest.sheet import Form, Scan, Unread
from stoker.record.history import Floats, Ints, Line, line_of, source_and_line
from stoker.record.keeper import LineKeeper

MAX_PLANS = 30_000
MAX_UNREAD_SHAPES = 5000
_GAPS_A_BLOCK = 64
_LAST_NUMBER = re.compile(r"(?<![\w.])-?\d[\d.]*(?:[eE][-+]?\d*)?\Z")


class _Rows:
    """One block's lines, each with its plan and its numbers."""

    def __init__(self, plans: list[Plan], which: Ints, numbers: Floats) -> None:
        self.plans, self.which, self.numbers = plans, which, numbers
        widths = np.array([plan.width for plan in plans])[which]
        self.offsets = np.cumsum(widths) - widths

    def flags(self, values: Iterable[object]) -> NDArray[np.bool_]:
        """A truth for each plan as a truth for each line."""
        return np.fromiter(map(bool, values), bool)[self.which]

    def gather(self, rows: Ints, fields_of: dict[int, tuple[Field, ...]]) -> Floats:
        table = np.array(list(fields_of.values()))
        chosen = np.searchsorted(np.array(list(fields_of)), self.which[rows])
        slots = table[:, :, 0].astype(np.int32)[chosen]
        values: Floats = self.numbers[np.where(slots < 0, -1, self.offsets[rows, None] + slots)]
        values *= table[:, :, 1][chosen]
        return values


class Scanner:
    def __init__(self, options: Options) -> None:
        self.scan, self._options = Scan(), options
        self._plans: dict[object, Plan] = {}
        self._notable: dict[str, bool] = {}
        self._unread: dict[str, Unread] = {}
        self._headers: dict[int, Header] = {}
        self._keeper, self._clock = LineKeeper(), Clock()
        self._decimal_commas: bool | None = None
        self._sample_lines_left = 0
        self._recent: list[str] = []

    def _plan(self, identity: object, line: str) -> Plan:
        if (plan := self._plans.get(identity)) is None:
            plan = self._plans[identity] = study(line, self._options, self._headers)
        return plan

    def _without_torn_end(self, block: Block) -> Block:
        """A number that the file ends in is dropped if the lines above show that it went on."""
        start = block.text.rfind("\n") + 1
        last, cut = block.text[start:], _LAST_NUMBER.search(block.text[start:][-40:])
        if not cut or not (lead := numerals.split(last[: -len(cut[0])]).skeletons[0]).strip():
            return block
        above = [line for line in self._recent if numerals.split(line).skeletons[0].startswith(lead + numerals.SLOT)]
        ends = [_LAST_NUMBER.search(line.rstrip()[-40:]) for line in above]
        longer = [numerals.split(line.rstrip()).skeletons[0] != lead + numerals.SLOT for line in above]
        if not above or not (all(longer) or all(end and _digits(end[0]) > _digits(cut[0]) for end in ends)):
            return block
        self.scan.skipped.append(
            f"the last number of line {source_and_line(int(block.places[-1]))[1]}, which is cut short"
        )
        return block._replace(text=block.text[: -len(cut[0])])

    def _rows(self, plain: str) -> tuple[_Rows, list[str], Ints]:
        """Also gives the distinct skeletons and the first line of each."""
        skeletons, numbers = numerals.split(plain)
        lines = plain.split("\n")
        first_lines = dict(zip(reversed(skeletons), range(len(lines) - 1, -1, -1), strict=True))
        index = {skeleton: number for number, skeleton in enumerate(first_lines)}
        headers, self._headers = self._headers, {}
        plans = [self._plan(skeleton, lines[row]) for skeleton, row in first_lines.items()]
        self._headers = headers
        rows = _Rows(plans, np.fromiter(map(index.__getitem__, skeletons), np.int64, len(lines)), numbers)
        self._refine(rows, skeletons, lines)
        return rows, skeletons, np.array(list(first_lines.values()))

    def _refine(self, rows: _Rows, skeletons: list[str], lines: list[str]) -> None:
        """Give a plan of their own to lines whose skeleton is not enough: table rows, and names with a number in."""
        index: dict[object, int] = {}
        for row in np.flatnonzero(rows.flags(p.headers or p.cells or p.key_slots for p in rows.plans)).tolist():
            plan = rows.plans[rows.which[row]]
            self._headers.update((len(header), header) for header in plan.headers)
            header = self._headers.get(plan.cells)
            if header or plan.key_slots:
                pinned = [rows.numbers[rows.offsets[row] + slot] for slot in plan.key_slots]
                identity = (skeletons[row], header, *pinned)
                if identity not in index:
                    index[identity] = len(rows.plans)
                    rows.plans.append(self._plan(identity, lines[row]))
                rows.which[row] = index[identity]

    def _samples(self, rows: _Rows) -> NDArray[np.bool_]:
        """Which lines a model wrote: those with a label, and those from a heading to the next line of the log's own."""
        index = np.arange(len(rows.which))
        opened = np.where(
            rows.flags(p.opens_sample for p in rows.plans), index, self._sample_lines_left - MAX_SAMPLE_LINES - 1
        )
        opened = np.maximum.accumulate(opened)
        ended = np.maximum.accumulate(np.where(rows.flags(p.ends_sample for p in rows.plans), index, -len(index) - 99))
        left = np.where(ended <= opened, np.maximum(opened + MAX_SAMPLE_LINES - index, -1), -1)
        self._sample_lines_left = max(0, int(left[-1]))
        inside: NDArray[np.bool_] = (left >= 0) & (opened < index)
        return inside | rows.flags(plan.is_sample for plan in rows.plans)

    def _times_and_ranks(self, rows: _Rows, places: Ints, samples: NDArray[np.bool_]) -> tuple[Floats, Floats, Floats]:
        """Each line's own time, the last time shown up to it, and its rank."""
        scan = self.scan
        own, ranks = np.full(len(places), np.nan), np.full(len(places), np.nan)
        heads = {number: plan.head for number, plan in enumerate(rows.plans) if plan.head is not Plan(0).head}
        if len(headed := np.flatnonzero(rows.flags(number in heads for number in range(len(rows.plans))) & ~samples)):
            parts = rows.gather(headed, heads)
            ranks[headed] = np.where((parts[:, -1] >= 0) & (parts[:, -1] < 2**31), parts[:, -1], np.nan)
            if (stamped := np.isfinite(parts[:, 3])).any():
                own[headed[stamped]] = self._clock.seconds(parts[stamped, :-1])
        times = filled(own, scan.last_time)
        if np.isfinite(own).any():
            before = np.append(scan.last_time, times[:-1])
            waits = np.nan_to_num(times - before)
            longest = [row for row in np.argsort(-waits)[:_GAPS_A_BLOCK].tolist() if waits[row] > 0]
            scan.gaps += [(int(places[row]), float(before[row]), float(times[row])) for row in longest]
            scan.first_time = float(own[np.isfinite(own)][0]) if np.isnan(scan.first_time) else scan.first_time
            scan.last_time = float(times[-1])
        return own, times, ranks

    def _collect_readings(
        self, rows: _Rows, block: Block, lines: list[str], muted: NDArray[np.bool_], extra: Floats
    ) -> None:
        plans_of: dict[Form, dict[int, tuple[Field, ...]]] = {}
        for number, plan in enumerate(rows.plans):
            if plan.form:
                plans_of.setdefault(plan.form, {})[number] = plan.fields
        form_index = {form: number for number, form in enumerate(plans_of)}
        forms = np.where(
            muted, -1, np.array([form_index.get(p.form, -1) if p.form else -1 for p in rows.plans])[rows.which]
        )
        order = np.argsort(forms, kind="stable")
        edges = np.searchsorted(forms[order], np.arange(len(plans_of) + 1))
        for number, (form, fields_of) in enumerate(plans_of.items()):
            chosen = order[edges[number] : edges[number + 1]]
            if len(chosen) and (sheet := self.scan.sheet(form, lines[chosen[0]].strip()[:400])):
                values = rows.gather(chosen, fields_of)
                values[:, 4] = values[:, 4:7].sum(1)
                values[:, 5:7] = extra[chosen]
                sheet.extend(block.places[chosen], values)

    def _note_unread(self, rows: _Rows, skeletons: list[str], firsts: Ints, places: Ints, lines: list[str]) -> None:
        counts = np.bincount(rows.which, minlength=len(firsts))
        for plan, row, count in zip(rows.plans, firsts.tolist(), counts.tolist(), strict=False):
            if count and not plan.form and plan.width > sum(slot >= 0 for slot, _ in plan.head):
                if known := self._unread.get(skeletons[row]):
                    self._unread[skeletons[row]] = known._replace(lines=known.lines + count)
                elif len(self._unread) < MAX_UNREAD_SHAPES:
                    self._unread[skeletons[row]] = Unread(count, int(places[row]), lines[row].strip()[:400])

    def _read(self, block: Block) -> None:
        if block.unterminated:
            block = self._without_torn_end(block)
        lines = block.text.split("\n")
        if max(map(len, lines)) > MAX_LINE_CHARS:
            self.scan.skipped.append(f"all but the first {MAX_LINE_CHARS:,} characters of a line")
            lines = [line[:MAX_LINE_CHARS] for line in lines]
            block = block._replace(text="\n".join(lines))
        self._recent = [line for line in (self._recent + lines[-8:])[-8:] if len(line) < 2000]
        if self._decimal_commas is None:
            self._decimal_commas = numerals.uses_decimal_commas(block.text[-100_000:])
        if len(self._plans) > MAX_PLANS:
            self._plans.clear()
            self._notable.clear()
        rows, skeletons, firsts = self._rows(numerals.plain_numerals(block.text, self._decimal_commas))
        samples = self._samples(rows)
        _, times, ranks = self._times_and_ranks(rows, block.places, samples)
        self._collect_readings(rows, block, lines, samples, np.column_stack((times, ranks)))
        self._note_unread(rows, skeletons, firsts, block.places, lines)
        self.scan.resumes += block.places[rows.flags(plan.resumes for plan in rows.plans) & ~samples].tolist()

        def line_at(row: int) -> Line:
            time, rank = float(times[row]), float(ranks[row])
            return Line(
                lines[row].rstrip(),
                int(block.places[row]),
                time if time == time else None,
                int(rank) if rank == rank else None,
            )

        for row in firsts.tolist():
            if skeletons[row] not in self._notable:
                self._notable[skeletons[row]] = self._options.notable(lines[row])
        notable = np.fromiter(map(self._notable.__getitem__, skeletons), bool, len(lines))
        for row in np.flatnonzero(notable & ~samples).tolist():
            self._keeper.add(line_at(row))
        if every_line := self._options.every_line:
            bars = rows.flags(plan.form and "bar" in plan.form.counter for plan in rows.plans) & ~notable
            shown = np.flatnonzero([bool(line.strip()) for line in lines])
            redrawn = bars[shown] & np.append(np.diff(line_of(block.places[shown])) == 0, False)[: len(shown)]
            for row in shown[~redrawn].tolist():
                every_line(line_at(row), bool(samples[row]))

    def read(self, texts: Iterable[str], source: int) -> Scan:
        scan = self.scan
        for block in blocks(texts, source, scan.skipped):
            if not block.text.isspace():
                self._read(block)
        scan.lines, scan.unread = self._keeper.lines(), list(self._unread.values())
        scan.skipped += self._keeper.losses()
        return scan


def _digits(numeral: str) -> tuple[bool, int]:
    return "e" in numeral.lower() and numeral[-1].isdigit(), len(numeral.partition(".")[2])
