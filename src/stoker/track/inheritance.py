"""What a run takes over from before: from its own earlier attempts, or from the run that it forks."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.common.errors import UserError
from stoker.common.safetext import strict
from stoker.record.events import AnyEvent, Config, Facts, Media, Metrics
from stoker.record.files import EventReader, last_events
from stoker.record.store import AttemptFolder, RunFolder, Store
from stoker.track.recorder import Recorder

_SETTINGS = (b'{"event":"config"', b'{"event":"facts"')


class Fork(NamedTuple):
    parent: RunFolder
    step: int

    def __str__(self) -> str:
        info = self.parent.info()
        return f"{info.project}/{info.id}?_step={self.step}"


class Inherited(NamedTuple):
    next_step: int
    config: dict[str, Any]
    summary: dict[str, Any]


def parse_fork(store: Store, project: str, text: str) -> Fork:
    if not (match := re.fullmatch(r"(.+)\?_?step=(\d+)", text)):
        raise UserError(f"fork_from should be 'RUN?_step=STEP', not '{text}'.")
    nearby = store.folder(project, match[1])
    return Fork(nearby if RunFolder.is_run(nearby.path) else store.find(match[1]), int(match[2]))


def _settings(attempt: AttemptFolder) -> Iterator[AnyEvent]:
    for rank in attempt.ranks()[:1]:
        yield from EventReader(attempt.events_file(rank), only=_SETTINGS).poll()


def from_attempts(attempts: list[AttemptFolder]) -> Inherited:
    step = -1
    config: dict[str, Any] = {}
    summary: dict[str, Any] = {}
    for attempt in attempts:
        tails = (event for rank in attempt.ranks() for event in last_events(attempt.events_file(rank), 1 << 18))
        logged = [event for event in tails if isinstance(event, Metrics | Media)]
        step = max((event.step for event in logged if event.step is not None), default=step)
        summary |= {key: float(v) for event in logged if isinstance(event, Metrics) for key, v in event.values.items()}
        for event in _settings(attempt):
            config |= event.values if isinstance(event, Config) else {}
            summary |= event.values if isinstance(event, Facts) and event.topic == "summary" else {}
    return Inherited(step + 1, config, summary)


def copy_readings(fork: Fork, recorder: Recorder) -> None:
    """The parent's curves up to the step, so that the fork stands on its own. They have no times: those were its."""
    from stoker.record.export import readings
    from stoker.record.loading import load_run

    series = load_run(fork.parent, lambda text: False).series
    kept = {
        key: (one := whole.without_rank_repeats().latest())[one.steps <= fork.step] for key, whole in series.items()
    }
    values: dict[str, float] = {}
    step = None
    for reading in readings(kept):
        if values and (reading.step != step or reading.key in values):
            recorder.write(Metrics(None, strict(values), step))
            values = {}
        step, values[reading.key] = reading.step, reading.value
    if values:
        recorder.write(Metrics(None, strict(values), step))
