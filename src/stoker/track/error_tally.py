"""Errors in side work, such as a metric or a hook: shown once with their traceback, then counted."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stoker.track.recorder import Recorder, warn


@dataclass
class _Seen:
    text: str
    count: int = 0
    step: int | None = None


class ErrorTally:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._seen: dict[tuple[str, type, str, int | None], _Seen] = {}

    @contextmanager
    def catching(self, what: str, step: int | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The message may hold the step, so an error is known by where it was raised.
            origin = traceback.extract_tb(error.__traceback__)[-1]
            key = (what, type(error), origin.filename, origin.lineno)
            seen = self._seen.setdefault(key, _Seen(f"{what} failed: {type(error).__name__}: {error}"))
            seen.count, seen.step = seen.count + 1, step
            if seen.count == 1:
                warn(
                    f"{what} failed at step {step}. The run goes on, and repeats are counted.\n{traceback.format_exc()}"
                )
            if seen.count.bit_count() == 1:  # at each doubling, so that a killed run keeps the rough count
                self._recorder.note("error", seen.text, step, seen.count)

    def close(self) -> None:
        for seen in self._seen.values():
            if seen.count.bit_count() > 1:
                self._recorder.note("error", seen.text, seen.step, seen.count)
            if seen.count > 1:
                warn(f"{seen.count:,} times: {seen.text}")
