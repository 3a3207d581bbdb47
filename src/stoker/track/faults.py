"""What goes wrong in tracking is said once, and then counted."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.track.recorder import Recorder, warn

MAX_SUBJECTS = 20


class Faults:
    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self._counts: Counter[str] = Counter()
        self._texts: dict[str, str] = {}

    def add(self, subject: str, reason: object) -> None:
        if subject not in self._counts and len(self._counts) >= MAX_SUBJECTS:
            subject = "more"
        self._counts[subject] += 1
        text = self._texts.setdefault(subject, f"Could not record {subject}: {reason!s:.300}")
        if (count := self._counts[subject]) == 1:
            warn(f"{text.rstrip('.')}. The run goes on, and repeats are counted.")
        if self._recorder and count.bit_count() == 1:  # at each doubling, so that a killed run keeps the rough count
            self._recorder.note("not-recorded", text, self._recorder.step, count)

    @contextmanager
    def catching(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a value's own code, or the disk, may raise anything
            self.add(subject, error)

    def close(self) -> None:
        for subject, count in self._counts.items():
            if count > 1:
                warn(f"{count:,} times: {self._texts[subject]}")
            if self._recorder and count.bit_count() > 1:
                self._recorder.note("not-recorded", self._texts[subject], self._recorder.step, count)
