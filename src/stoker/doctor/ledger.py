"""Where the time went."""

import math
from dataclasses import dataclass
from typing import get_args

from stoker.record.events import Category
from stoker.record.history import History

CATEGORIES: tuple[Category, ...] = get_args(Category)


@dataclass(frozen=True)
class Ledger:
    total_s: float
    by_category: dict[Category, float]  # sums to the total


def balanced(total: float, seconds: dict[Category, float]) -> Ledger:
    """A ledger in which all that is unaccounted for is `other`."""
    known = {category: seconds[category] for category in CATEGORIES if category != "other" and seconds.get(category)}
    total = max(total, sum(known.values()))
    return Ledger(total, known | {"other": total - sum(known.values())})


def measured_ledger(history: History) -> Ledger | None:
    """From the spans that a run recorded. Work on steps that a later attempt went through again is `redone`."""
    timed = [(a, a.start, a.end) for a in history.attempts if a.start is not None and a.end is not None]
    if not timed:
        return None
    seconds: dict[Category, float] = dict.fromkeys(CATEGORIES, 0.0)
    resumed_at, next_start = math.inf, None
    for attempt, start, end in reversed(timed):
        steps = [span.step for span in attempt.spans if span.step is not None]
        for span in attempt.spans:
            lost = span.step is not None and span.step > resumed_at and span.category in ("steps", "data", "eval")
            seconds["redone" if lost else span.category] += span.seconds
        if next_start is not None:
            seconds["down"] += max(0.0, next_start - end)
        resumed_at, next_start = min([resumed_at, *steps]), start
    return balanced(timed[-1][2] - timed[0][1], seconds)
