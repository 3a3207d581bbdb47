"""What the rules work from: a history, with the things that several of them need worked out once."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stoker.doctor.incidents import Incident, find_incidents
from stoker.doctor.roles import find_roles, seconds_a_unit
from stoker.record.history import Floats, History, Line, Series, Wait, line_of, source_and_line, source_of
from stoker.record.meaning import LOSS_KEY_SETTING, is_eval, words
from stoker.record.queueing import QueuedJob, jobs_in, queued_jobs

_RANKS_RUN_ON_S = 30  # until a launcher ends them, other ranks may log on
_GAUGES = ("lr", "samples_per_s", "tokens_per_s")  # a framework may stamp these where the script prints its loss bare
_FINISHED = re.compile(
    r"(?i)train(?:ing)?(?: run| job| loop)?(?: is| has| was)?(?: successfully)? (?:finished|completed?|done"
    r"|ended)\b(?! epoch| for| with error)"
    r"|(?:finished|done|completed) training(?! epoch| for| step| on)|exits successfully"
    r"|sav(?:ed|ing) (?:the )?final|trainer\.fit`? stopped|early stopping (?:triggered|at|after)"
    r"|epoch \d+: early stopping"
)


@dataclass(frozen=True)
class Pace:
    """Seconds a step at each of a run's readings, and the steps since the reading before."""

    series: Series
    strides: Floats
    from_stamps: bool


def of_one_rank(series: Series) -> Series:
    return (
        series
        if not len(series) or series.ranks.min() == series.ranks.max()
        else series[series.ranks == series.ranks[0]]
    )


def strides(series: Series) -> Floats:
    """The steps since the reading before; NaN for an attempt's first."""
    gaps = np.diff(series.steps, prepend=np.nan)
    gaps[[rows.start for rows in series.by_attempt()]] = np.nan
    gaps[gaps < 0] = np.nan
    return gaps


class Case:
    def __init__(self, history: History) -> None:
        self.history = history
        self.series = {key: one.without_rank_repeats() for key, one in history.series.items()}
        self.roles = find_roles(self.series, history.config.get(LOSS_KEY_SETTING))
        self.last_attempt = history.attempts[-1].number if history.attempts else 1
        # Stoker's trainer times its steps. For any other run, the times of its readings have to do.
        self.timed_itself = any(span.category == "steps" for attempt in history.attempts for span in attempt.spans)

    @cached_property
    def queue(self) -> dict[str, QueuedJob]:
        """The jobs that its output speaks of."""
        return jobs_in(self.history.facts) or queued_jobs(line for line in self.history.lines if "job" in line.text)

    @cached_property
    def waits(self) -> list[Wait]:
        timed = ((name, job.wait, job.places) for name, job in self.queue.items())
        return self.history.waits + [Wait(*wait, name, places) for name, wait, places in timed if wait]

    @cached_property
    def queued(self) -> list[tuple[float, float]]:
        """The stretches in which any job waited."""
        joined: list[tuple[float, float]] = []
        for start, end, *_ in sorted(self.waits):
            if joined and start <= joined[-1][1]:
                start, before = joined.pop()
                end = max(end, before)
            joined.append((start, end))
        return joined

    @property
    def queued_s(self) -> float:
        return sum(end - start for start, end in self.queued)

    def role(self, name: str) -> Series | None:
        return self.series[key] if (key := self.roles[name]) else None

    def in_seconds(self, role: str) -> Series | None:
        if (series := self.role(role)) is None or (unit := seconds_a_unit(self.roles[role] or "")) == 1:
            return series
        return replace(series, values=series.values * unit)

    @cached_property
    def loss(self) -> Series | None:
        """The training loss of one rank, as the run stands after its restarts."""
        series = self.role("train_loss")
        return None if series is None else of_one_rank(series).latest()

    @cached_property
    def progress(self) -> Series | None:
        """The series whose readings show best that training went on."""
        stepped = [one for key, one in self.series.items() if not is_eval(key) and len(one) > 1]
        return self.role("train_loss") or max(stepped, key=len, default=None)

    @cached_property
    def pace(self) -> Pace | None:
        """From a step time that is logged for every step, else from stamps, else from a step time that is logged."""
        logged = self.in_seconds("step_time")
        pace = None
        if logged is not None and np.isfinite(logged.steps).all() and len(logged := of_one_rank(logged)) > 1:
            pace = Pace(logged, strides(logged), from_stamps=False)
            if np.nanmedian(pace.strides) == 1 and not np.isfinite(logged.times).any():
                return pace
            if self.timed_itself:
                return pace
        if (clock := self.clock) is not None and np.isfinite(clock.steps).any():
            gaps = strides(clock)
            seconds = np.diff(clock.values, prepend=np.nan) / gaps
            if (usable := np.isfinite(seconds) & (seconds >= 0)).any() and np.median(seconds[usable]) > 0:
                return Pace(replace(clock, values=seconds)[usable], gaps[usable], from_stamps=True)
        return pace

    @cached_property
    def clock(self) -> Series | None:
        """Seconds at each reading: its stamp, or a running time that it shows."""
        runtime = self.in_seconds("runtime")
        for series in filter(None, (self.progress, *(() if runtime and len(runtime) > 1 else map(self.role, _GAUGES)))):
            if (timed := np.isfinite((one := of_one_rank(series)).times)).sum() > 1:
                one = one if timed.all() else one[timed]
                return replace(one, values=one.times)
        return of_one_rank(runtime) if runtime is not None and len(runtime) > 1 else None

    @cached_property
    def incidents(self) -> list[Incident]:
        lines = self.history.lines
        found = find_incidents(lines)
        times = [incident.line.time for incident in found if incident.line.time is not None]
        if (
            len({source_and_line(incident.line.place)[0] for incident in found}) > 1
            and len(times) == len(found)
            and max(times) - min(times) < 1e7
        ):
            found.sort(key=lambda incident: incident.line.time or 0)
        return sorted(found, key=lambda incident: incident.line.attempt)

    @cached_property
    def _last_readings(self) -> dict[tuple[int, int], Series]:
        """By file and attempt, the last few readings that show progress."""
        found: dict[tuple[int, int], Series] = {}
        of_all_ranks = self.history.series.get(self.roles["train_loss"] or "")
        for series in (self.series.get("progress"), of_all_ranks or self.progress):
            for rows in series.by_attempt() if series is not None else ():
                part = series[rows][-20_000:]  # type: ignore[index]
                for source in np.unique(source_of(part.places)).tolist():
                    found[source, int(part.attempts[0])] = part[source_of(part.places) == source]
        return found

    def went_on_after(self, line: Line) -> tuple[int, int]:
        """How many readings of its attempt followed a line, and over how many lines of its file."""
        source, number = source_and_line(line.place)
        if (near := self._last_readings.get((source, line.attempt))) is not None:
            later = near.places > line.place
            if (
                line.time is not None
                and self.history.from_log
                and np.isfinite(near.times[-1])
                and 0 < line.time - near.times[-1] < 1e6
            ):
                return 0, 0  # buffered output came out after the error
            return int(later.sum()), int(line_of(near.places[-1:])[0]) - number
        others = [one for (_, attempt), one in self._last_readings.items() if attempt == line.attempt]
        if line.time is None or not others:
            return 0, 0
        same_rank = [one for one in others if line.rank in one.ranks[-1:]]
        after = line.time + (0 if same_rank else _RANKS_RUN_ON_S)
        count = max(int(((one.times > after) & (one.times < after + 1e7)).sum()) for one in same_rank or others)
        return count, 1000 * count

    @cached_property
    def finished(self) -> bool:
        if self.history.attempts and self.history.attempts[-1].outcome == "finished":
            return True
        if not self.history.from_log:
            return False
        totals = [one for key, one in self.series.items() if words(key)[-2:] == ("train", "runtime")]
        if any(one.attempts[-1] == self.last_attempt for one in totals):  # Hugging Face's closing summary
            return True
        said = (
            line
            for line in self.history.lines[-2000:]
            if line.attempt == self.last_attempt and _FINISHED.search(line.text)
        )
        return any(not self.went_on_after(line)[0] for line in said)

    def position(self, series: Series, row: int) -> str:
        """Where in the run a reading stands, as in "at step 40"."""
        if np.isfinite(series.steps[row]):
            return f"step {int(series.steps[row]):,}"
        epochs = self.series.get("epoch")
        if epochs is not None and len(earlier := np.flatnonzero(epochs.places <= series.places[row])):
            return f"epoch {epochs.values[earlier[-1]]:g}"
        return f"reading {row % len(series) + 1:,}"

    def position_before(self, line: Line) -> str:
        """A phrase such as " after step 40", or nothing."""
        if (series := self.progress) is None:
            return ""
        own = series.attempts == line.attempt
        near = own & (source_of(series.places) == source_and_line(line.place)[0])
        own &= ~(series.times > (line.time or np.inf) + 1) | self.history.from_log
        before = np.flatnonzero(near & (series.places <= line.place) if near.any() else own)
        if not len(before):
            return " before its first reading"
        position = self.position(series, int(before[-1]))
        return f" in or after {position}" if position.startswith("epoch") else f" after {position}"
