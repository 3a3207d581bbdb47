"""What goes wrong in tracking is said once, and then counted."""

from collections.abc import Iterator
from contextlib import contextmanager

from stoker.track.recorder import Recorder, warn
from stoker.track.tally import Tally

MAX_SUBJECTS = 20


class Faults(Tally):
    def __init__(self, recorder: Recorder | None) -> None:
        super().__init__(recorder, "not-recorded")

    def add(self, subject: str, reason: object) -> None:
        if subject not in self._seen and len(self._seen) >= MAX_SUBJECTS:
            subject = "more"
        text = f"Could not record {subject}: {reason!s:.300}"
        if self._count(subject, text, self._recorder.step if self._recorder else None):
            warn(f"{text.rstrip('.')}. The run goes on, and repeats are counted.")

    @contextmanager
    def catching(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a value's own code, or the disk, may raise anything
            self.add(subject, error)
