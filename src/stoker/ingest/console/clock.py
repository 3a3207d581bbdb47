"""Turn the parts of timestamps into seconds, filling in the year or the day where a logger leaves it out."""

import numpy as np

from stoker.record.history import Floats

DAY = 86400.0
_NO_YEAR = 1972  # a leap year, and early enough that such times are not taken for dates
_MAX_STEP_BACK = 3600.0  # a clock without a date that goes back further has passed midnight


def filled(values: Floats, before: float = np.nan) -> Floats:
    """Each NaN replaced by the last number before it."""
    extended = np.append(before, values)
    result: Floats = extended[np.maximum.accumulate(np.where(np.isnan(extended), 0, np.arange(len(extended))))][1:]
    return result


class Clock:
    def __init__(self) -> None:
        self._year = self._month = self._last = np.nan
        self._shows_years = self._shows_days = False

    def _begin(self, year: Floats, day: Floats) -> None:
        """The first stamps decide how much of a date counts, so that all times of a file can be compared."""
        self._shows_years, self._shows_days = bool(np.isfinite(year).any()), bool(np.isfinite(day).any())
        self._year = year[np.isfinite(year)][0] if self._shows_years else _NO_YEAR

    def seconds(self, parts: Floats) -> Floats:
        """From rows of year, month, day, hour, minute, second and zone. Without a zone, a time counts as UTC."""
        year, month, day, hour, minute, second, zone = parts.T
        year = np.where(year < 100, year + 2000, year)
        sound = (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31) & ~(year < 1970) & ~(year > 2200)
        year, month, day = (np.where(sound, part, np.nan) for part in (year, month, day))
        if np.isnan(self._year):
            self._begin(year, day)
        second = np.where(second > 1e11, second / 1000, second)  # Unix time in milliseconds
        of_day = (np.where(hour < 0, -hour % 12, hour) - np.nan_to_num(zone)) * 3600 + minute * 60 + second
        of_day = np.where(np.abs(of_day) < 1e10, of_day, 0)

        months = filled(month, self._month)
        new_years = np.cumsum((np.append(self._month, months[:-1]) == 12) & (months == 1))
        stated = np.where(year == 1970, np.nan, year) if self._shows_years else np.full_like(year, np.nan)
        years = filled(stated - new_years, self._year) + new_years
        self._year, self._month = years[-1], months[-1]
        years = np.where(year == 1970, year, years)
        first_days = np.nan_to_num((years - 1970) * 12 + month - 1).astype("M8[M]").astype("M8[D]").astype(float)
        dated = (first_days + day - 1) * DAY + of_day if self._shows_days else np.full_like(day, np.nan)

        previous = of_day[0] if np.isnan(self._last) else self._last
        run = np.cumsum((np.diff(of_day, prepend=previous) + _MAX_STEP_BACK) % DAY - _MAX_STEP_BACK)
        offsets = dated - run
        anchored = np.isfinite(offsets)
        start = offsets[anchored][0] if np.isnan(self._last) and anchored.any() else previous
        times: Floats = np.where(anchored, dated, filled(offsets, start) + run)
        self._last = times[-1]
        return times
