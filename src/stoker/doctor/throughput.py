"""The steady rate of a run, without start-up and compilation."""

import numpy as np

from stoker.doctor.case import Case, of_one_rank, strides
from stoker.doctor.trend import block_medians
from stoker.record.history import Series
from stoker.record.meaning import words


def rate_behind_average(case: Case, printed: Series) -> float | None:
    """The true rate, if the printed one is all work since step 0 over the process's age and is far from true.

    Then step / rate is the age over the work of a step, which grows in a straight line.
    """
    printed = of_one_rank(printed)
    printed = printed[printed.by_attempt()[-1]][-2000:]
    if len(printed) < 8 or case.pace is None or not (printed.values > 0).all():
        return None
    slopes = np.diff(printed.steps / printed.values) / np.diff(printed.steps)
    slope, levels = np.median(slopes), block_medians(case.pace.series.values[-2000:], 3)
    drift = np.diff(printed.values)
    smooth = max(np.mean(drift < 0), np.mean(drift > 0)) > 0.9
    straight = slope > 0 and np.quantile(np.abs(slopes / slope - 1), 0.75) < 0.1
    far = abs(printed.values[-1] * slope - 1) > 0.15
    return float(1 / slope) if smooth and straight and far and np.ptp(levels) < 0.1 * levels.min() else None


def _steady(case: Case, rates: Series) -> float | None:
    warm = np.isfinite(rates.values) & (rates.values > 0)
    if len(rates) > len(rates.by_attempt()):
        warm[[rows.start for rows in rates.by_attempt()]] = False
    if not warm.any():
        return None
    values = rates.values[warm]
    # The trainer's rates leave compiling out. Others may not, so there the median stands for the steady state.
    return float(1 / np.mean(1 / values) if case.timed_itself else np.median(values))


def steps_per_second(case: Case) -> float | None:
    if (pace := case.pace) is None:
        return None
    values = pace.series.values[np.isfinite(pace.series.values)]
    typical = values[values <= 2 * np.median(values)] if len(values) else values  # whole seconds make a median coarse
    return float(1 / typical.mean()) if len(typical) and typical.mean() > 0 else None


def throughput(case: Case) -> dict[str, float | None]:
    speed = None if case.timed_itself else steps_per_second(case)
    found: dict[str, float | None] = {}
    for unit in ("tokens", "samples"):
        role, rate = f"{unit}_per_s", None
        if (printed := case.role(role)) is not None:
            rate = rate_behind_average(case, printed) or _steady(case, printed)
            if {"gpu", "device", "chip", "tgs"} & set(words(case.roles[role] or "")):
                found[f"{role}_per_device"], rate = rate, None
        if rate is None and speed and (seen := case.role(f"{unit}_seen")) is not None:
            each = np.diff(seen.values, prepend=np.nan) / strides(seen)
            rate = float(np.median(each[np.isfinite(each)]) * speed) if np.isfinite(each).any() else None
        found[role] = rate
    return found | ({"steps_per_s": speed} if speed else {})
