"""Give each line of a block its plan and its numbers. A skeleton is studied once."""

import re
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from stoker.ingest.console import numerals
from stoker.ingest.console.plan import Field, Plan, study
from stoker.ingest.console.tables import Header
from stoker.ingest.options import Options
from stoker.record.history import Floats, Ints

MAX_PLANS = 30_000
_STUDIED_IN_FULL = 3000  # after so many, a line that stands alone and has no word of training is passed over
_TRAINING_WORD = re.compile(r"loss|acc|step|iter|epoch|batch|eval|val|test|ppl|resum|sample:|generat|prompt")


def _indices(items: list[str]) -> tuple[list[str], Ints]:
    """The distinct items, and for each item its index among them."""
    index = {item: number for number, item in enumerate(dict.fromkeys(items))}
    return list(index), np.fromiter(map(index.__getitem__, items), np.int64, len(items))


class Rows:
    def __init__(self, plans: list[Plan], which: Ints, offsets: Ints, numbers: Floats) -> None:
        self.plans, self.which, self.offsets, self.numbers = plans, which, offsets, numbers

    def flags(self, holds: Callable[[Plan], object]) -> NDArray[np.bool_]:
        """For each line, whether something holds of its plan."""
        return np.fromiter((bool(holds(plan)) for plan in self.plans), bool)[self.which]

    def gather(self, rows: Ints, fields_of: dict[int, tuple[Field, ...]]) -> Floats:
        """For each of the rows, the values of the fields that are given for its plan."""
        table = np.array(list(fields_of.values()))
        chosen = np.searchsorted(np.array(list(fields_of)), self.which[rows])
        slots = table[:, :, 0].astype(np.int32)[chosen]
        values: Floats = self.numbers[np.where(slots < 0, -1, self.offsets[rows, None] + slots)]
        values *= table[:, :, 1][chosen]
        return values


class Planner:
    def __init__(self, options: Options, sample: str) -> None:
        self._options, self._decimal_commas = options, numerals.uses_decimal_commas(sample)
        self._plans: dict[object, Plan] = {}
        self._headers: dict[int, Header] = {}  # the last of each width
        self._header_line = ""
        self._studied = 0

    def _plan(self, skeleton: str, line: str, alone: bool) -> Plan:
        if plan := self._plans.get(skeleton):
            return plan
        notable = self._options.notable(line)
        hurried = alone and self._studied > _STUDIED_IN_FULL and not notable and not self._options.pattern
        if hurried and not _TRAINING_WORD.search(line.lower()):
            return Plan(skeleton.count(numerals.SLOT), skeleton)
        self._studied += 1
        plan = self._plans[skeleton] = study(line, self._options)
        plan.skeleton, plan.notable = skeleton, notable
        return plan

    def _refine(self, rows: Rows, line_at: Callable[[int], str]) -> None:
        """Give a plan of their own to lines whose skeleton is not enough: table rows, and names with a number in."""
        index: dict[object, int] = {}
        for row in np.flatnonzero(rows.flags(lambda plan: plan.headers or plan.cells or plan.key_slots)).tolist():
            plan = rows.plans[rows.which[row]]
            self._headers.update((len(header), header) for header in plan.headers)
            self._header_line = line_at(row) if plan.headers else self._header_line
            header = self._headers.get(plan.cells) or (self._header_line if plan.cells else None)
            if header or plan.key_slots:
                identity = (plan.skeleton, header, *(rows.numbers[rows.offsets[row] + slot] for slot in plan.key_slots))
                if identity not in self._plans:
                    own = self._plans[identity] = study(line_at(row), self._options, header)
                    own.skeleton, own.notable = plan.skeleton, plan.notable
                if identity not in index:
                    index[identity] = len(rows.plans)
                    rows.plans.append(self._plans[identity])
                rows.which[row] = index[identity]

    def rows(self, lines: list[str]) -> Rows:
        if len(self._plans) > MAX_PLANS:
            self._plans.clear()
        distinct, text_of = _indices(lines)  # a bar draws the same line again and again
        plain = numerals.plain_numerals("\n".join(distinct), self._decimal_commas)
        skeletons, numbers = numerals.split(plain)
        texts = plain.split("\n")
        shapes, shape_of = _indices(skeletons)
        _, firsts, counts = np.unique(shape_of, return_index=True, return_counts=True)
        examples: Iterable[str] = map(texts.__getitem__, firsts.tolist())
        plans = list(map(self._plan, shapes, examples, (counts == 1).tolist()))
        widths = np.array([plan.width for plan in plans])[shape_of]
        rows = Rows(plans, shape_of[text_of], (np.cumsum(widths) - widths)[text_of], numbers)
        self._refine(rows, lambda row: texts[text_of[row]])
        return rows
