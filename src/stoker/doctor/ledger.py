"""Where the time went."""

import math
from collections.abc import Sequence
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


def with_queue_time(ledger: Ledger | None, history: History, queued: Sequence[tuple[float, float]]) -> Ledger | None:
    """Waits between attempts were `down`, and those within one start-up or unexplained. Others add to the total."""
    if not queued:
        return ledger
    timed = [(a.start, a.end) for a in history.attempts if a.start is not None and a.end is not None]
    seconds: dict[Category, float] = dict.fromkeys(CATEGORIES, 0.0) | (ledger.by_category if ledger else {})
    first, last = (timed[0][0], timed[-1][1]) if timed and ledger else (math.inf, math.inf)

    def covered(start: float, end: float) -> float:
        return sum(max(0.0, min(end, stop) - max(start, begin)) for begin, stop in queued)

    def take(amount: float, *pools: Category) -> None:
        for pool in pools:
            taken = min(seconds[pool], amount)
            seconds[pool], seconds["queued"], amount = seconds[pool] - taken, seconds["queued"] + taken, amount - taken

    within = sum(covered(*stretch) for stretch in timed) if ledger else 0.0
    take(covered(first, last) - within, "down", "other")
    take(within, "startup", "other")
    seconds["queued"] += covered(-math.inf, first) + covered(last, math.inf)
    if queued[0][0] < first < math.inf:  # from the allocation to the first process
        seconds["startup"] += first - queued[0][0] - covered(-math.inf, first)
    return balanced(sum(seconds.values()), seconds)
