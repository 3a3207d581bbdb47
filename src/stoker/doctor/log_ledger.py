"""The time ledger of a run that is known only from its log or its readings."""

import re

import numpy as np

from stoker.doctor.case import Case, of_one_rank
from stoker.doctor.ledger import CATEGORIES, Ledger, balanced
from stoker.doctor.pauses import SAVING, find_pauses
from stoker.doctor.throughput import steps_per_second
from stoker.record.events import Category
from stoker.record.history import Line, Series, source_and_line, source_of
from stoker.record.meaning import is_eval, words

Seconds = dict[Category, float]
_ABOUT_THE_FUTURE = re.compile(r"(?i)will be|every|interval|\bsave_\w+|config|tokenizer")


def _first_steps(case: Case, part: Series, step_s: float) -> float:
    """The work before an attempt's first reading, which no interval between readings covers."""
    stride = part.steps[1] - part.steps[0] if len(part) > 1 else 1
    return float(np.nan_to_num(min(stride, max(1, part.steps[0])))) * step_s


def _stepping(case: Case) -> Seconds:
    """The time from each attempt's first reading to its last."""
    seconds: Seconds = dict.fromkeys(CATEGORIES, 0.0)
    if (pace := case.pace) is None:
        if (clock := case.clock) is not None:  # epochs without steps
            seconds["steps"] = sum(float(np.ptp(clock.values[rows])) for rows in clock.by_attempt())
        elif (epochs := case.in_seconds("epoch_time")) is not None:
            seconds["steps"] = float(np.nansum(epochs.values))
        return seconds
    series, pauses = pace.series, find_pauses(case)
    usual = np.nanmedian(pace.strides)
    work = np.nan_to_num(series.values * np.where(np.isnan(pace.strides), 1, pace.strides))
    if not pace.from_stamps and usual > 1:  # one step's time stands for its stretch, but a pause within it does not
        work = np.minimum(work, 2 * np.median(series.values) * np.nan_to_num(pace.strides, nan=usual))
    elif pauses and (pace.from_stamps or case.role("between_steps") is None):
        work[np.isin(series.places, pauses.places)] -= pauses.seconds
    if pauses:
        for category, lost in zip(pauses.categories, pauses.seconds.tolist(), strict=True):
            seconds[category] += lost
        seconds["eval"] -= pauses.saving_within_eval_s
        seconds["checkpoint"] += pauses.saving_within_eval_s
    resumed_at, reached = np.inf, -np.inf
    progress = of_one_rank(case.progress or series)
    for rows in reversed(progress.by_attempt()):
        own = series.attempts == progress.attempts[rows.start]
        afresh = resumed_at <= progress.steps[rows.start]  # then it may be another run, which need not go as far
        lost_steps = own & (series.steps >= resumed_at) & (series.steps <= (reached if afresh else np.inf))
        reached = np.fmax(reached, progress.steps[rows.stop - 1])
        seconds["redone"] += float(work[lost_steps].sum())
        seconds["steps"] += float(work[own & ~lost_steps].sum())
        resumed_at = np.fmin(resumed_at, progress.steps[rows.start])
    if (data := case.in_seconds("data_time")) is not None and (step := case.in_seconds("step_time")) is not None:
        share = np.nan_to_num(np.clip(np.median(data.values) / np.median(step.values), 0, 1))
        seconds["data"], seconds["steps"] = seconds["steps"] * share, seconds["steps"] * (1 - share)
    return seconds


def _add_edges(case: Case, seconds: Seconds) -> None:
    """Start-up, the first steps and the time between attempts."""
    speed, clock, previous_end = steps_per_second(case), case.clock, None
    parts = {int(clock.attempts[rows.start]): clock[rows] for rows in clock.by_attempt()} if clock is not None else {}
    for attempt in case.history.attempts:
        if attempt.start is not None and previous_end is not None and 0 < attempt.start - previous_end < 1e7:
            seconds["down"] += attempt.start - previous_end
        previous_end = attempt.end
        if (part := parts.get(attempt.number)) is None:
            continue
        lead = part.values[0] - (attempt.start or 0)
        if 0 < lead < 2e5:
            first = min(lead, _first_steps(case, part, 1 / speed)) if speed else 0
            seconds["steps"] += first if case.pace and case.pace.from_stamps else 0
            seconds["startup"] += lead - first if attempt.start is not None else 0


def _put_in_spans(case: Case, seconds: Seconds) -> None:
    """What a script timed with `stoker.span` replaces the estimate, and comes out of where that had put it."""
    measured: Seconds = {}
    clock = case.clock
    first, last = (clock.values[0], clock.values[-1]) if clock is not None else (np.inf, np.inf)
    for span in (span for attempt in case.history.attempts for span in attempt.spans):
        measured[span.category] = measured.get(span.category, 0) + span.seconds
        left, ended = span.seconds, span.time or 0
        pools: tuple[Category, ...] = ("startup", "steps") if ended <= first else (span.category, "other", "steps")
        for pool in pools if ended <= last else ():
            taken = min(seconds[pool], left)
            seconds[pool], left = seconds[pool] - taken, left - taken
    seconds.update({category: seconds[category] + spent for category, spent in measured.items()})


def log_ledger(case: Case) -> Ledger | None:
    seconds = _stepping(case)
    _add_edges(case, seconds)
    _put_in_spans(case, seconds)
    for key, series in case.series.items():  # Hugging Face's trainer times its evaluations
        if is_eval(key) and words(key)[-1:] == ("runtime",) and len(words(key)) == 2 and not seconds["eval"]:
            seconds["eval"] = float(np.nansum(series.values))
    timed = [
        (attempt.start, attempt.end)
        for attempt in case.history.attempts
        if attempt.start is not None and attempt.end is not None
    ]
    stated = case.in_seconds("runtime")
    totals = [sum(seconds.values()), sum(end - start for start, end in timed) + seconds["down"]]
    totals += [float(np.nan_to_num(stated.values[-1]))] if stated is not None else []
    sound = {category: float(value) for category, value in seconds.items() if 0 < value < 1e9}
    return balanced(float(total), sound) if 0 < (total := max(totals)) < 1e9 else None


def lines_about_saving(case: Case) -> list[Line]:
    return [line for line in case.history.lines if SAVING.search(line.text) and not _ABOUT_THE_FUTURE.search(line.text)]


def unsaved_work(case: Case) -> dict[str, float]:
    """The steps and seconds since the last checkpoint that the log mentions and that training outlived."""
    if case.progress is None:
        return {}
    progress = of_one_rank(case.progress)
    part = progress[progress.by_attempt()[-1]]
    saves = lines_about_saving(case)
    source = source_of(part.places)[0]
    saves = [line for line in saves if line.place > part.places[0] and source_and_line(line.place)[0] == source]
    done = [line for line in saves if line.place < part.places[-1] or not re.search("(?i)saving|writing", line.text)]
    if not done:
        return {}
    row = max(0, int(np.searchsorted(part.places, done[-1].place)) - 1)
    steps, speed = part.steps[-1] - part.steps[row], steps_per_second(case)
    figures = {"unsaved_steps": steps, "unsaved_s": steps / speed if speed else part.times[-1] - part.times[row]}
    return {name: float(value) for name, value in figures.items() if value > 0}
