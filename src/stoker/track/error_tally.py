"""Errors in side work, such as a metric or a hook: shown once with their traceback, then counted."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.track.recorder import Recorder, warn
from stoker.track.tally import Tally


class ErrorTally(Tally):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder, "error")

    @contextmanager
    def catching(self, what: str, step: int | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The message may hold the step, so an error is known by where it was raised.
            origin = traceback.extract_tb(error.__traceback__)[-1]
            key = (what, type(error), origin.filename, origin.lineno)
            if self._count(key, f"{what} failed: {type(error).__name__}: {error}", step):
                warn(
                    f"{what} failed at step {step}. The run goes on, and repeats are counted.\n{traceback.format_exc()}"
                )
