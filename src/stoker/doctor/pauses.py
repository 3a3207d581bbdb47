"""The moments at which a logged run took longer than its steps need, and what it was doing then."""

import re
from bisect import bisect
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stoker.doctor.case import Case, of_one_rank
from stoker.doctor.trend import local_median
from stoker.record.events import Category
from stoker.record.history import Floats, Ints
from stoker.record.meaning import is_eval

SAVING = re.compile(r"(?i)\bsav(?:ing|ed)\b|checkpoint (?:written|saved)|(?:writing|wrote|uploading) .{0,30}checkpoint")
_ACTIVITIES: tuple[tuple[Category, re.Pattern[str]], ...] = (
    ("compile", re.compile(r"(?i)compiling|compilation")),
    ("eval", re.compile(r"(?i)evaluat|validat")),
    ("checkpoint", SAVING),
)


@dataclass(frozen=True)
class Pauses:
    steps: Floats
    seconds: Floats
    places: Ints
    categories: list[Category]
    stride: float  # steps between readings
    span: float  # steps that the readings cover
    total_s: float
    saving_within_eval_s: float  # where one pause held both, and stamps show how long the save took


def _categories(case: Case, after: Ints, until: Ints) -> list[Category]:
    """By the lines within each stretch. Of several activities, the first in `_ACTIVITIES` counts."""
    found: list[Category] = ["other"] * len(after)
    for category, pattern in reversed(_ACTIVITIES):
        marks = [np.array([line.place for line in case.history.lines if pattern.search(line.text)], np.int64)]
        marks += [series.places for key, series in case.series.items() if category == "eval" and is_eval(key)]
        places = np.sort(np.concatenate(marks))
        for row in np.flatnonzero(
            np.searchsorted(places, until, "right") > np.searchsorted(places, after, "right")
        ).tolist():
            found[row] = category
    return found


@lru_cache(maxsize=1)
def find_pauses(case: Case) -> Pauses | None:
    pace, between = case.pace, case.in_seconds("between_steps")
    if pace is None or len(pace.series) < 3:
        return None
    usual = local_median(pace.series.values, 50)
    total = float(np.nansum(pace.series.values * pace.strides))
    if between is not None and not pace.from_stamps:
        series = of_one_rank(between)
        excess = series.values - np.median(series.values)
        long, total = excess > max(0.5, 0.02 * np.median(usual)), total + float(series.values.sum())
    else:
        series, gaps = pace.series, pace.strides if pace.from_stamps else 1
        excess = (series.values - usual) * gaps
        jitter = 8 * np.median(np.abs(excess))
        coarse = pace.from_stamps and bool((series.times[:100] % 1 == 0).all())
        long = excess > np.maximum(max(jitter, 2.5 if coarse else 0.5), 0.05 * usual * gaps)
    rows = np.flatnonzero(long & (series.steps > 0))  # before the first step is start-up
    after = series.places[np.maximum(rows - 1, 0)]
    stride = float(np.nanmedian(pace.strides))
    places, categories = series.places[rows], _categories(case, after, series.places[rows])
    saves = [(line.place, line.time) for line in case.history.lines if line.time and SAVING.search(line.text)]
    saving = 0.0
    for row in (row for row, category in enumerate(categories) if category == "eval"):
        within = saves[bisect(saves, (after[row],)) : bisect(saves, (places[row],))]
        saving += min(excess[rows[row]], max(0, within[-1][1] - within[0][1])) if within else 0
    span = float(np.ptp(pace.series.steps))
    return Pauses(series.steps[rows], excess[rows], places, categories, max(1, stride), span, total, saving)
