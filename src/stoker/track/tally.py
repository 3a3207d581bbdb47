"""Count troubles that repeat, so that each is shown once and none vanishes."""

from dataclasses import dataclass

from stoker.track.recorder import Recorder, warn


@dataclass
class _Seen:
    text: str
    count: int = 0
    step: int | None = None


class Tally:
    def __init__(self, recorder: Recorder | None, note_kind: str) -> None:
        self._recorder, self._note_kind = recorder, note_kind
        self._seen: dict[object, _Seen] = {}

    def _count(self, key: object, text: str, step: int | None) -> bool:
        """Whether it is the first of its key."""
        seen = self._seen.setdefault(key, _Seen(text))
        seen.count, seen.step = seen.count + 1, step
        if seen.count.bit_count() == 1:  # at each doubling, so that a killed run keeps the rough count
            self._note(seen)
        return seen.count == 1

    def _note(self, seen: _Seen) -> None:
        if self._recorder:
            self._recorder.note(self._note_kind, seen.text, seen.step, seen.count)

    def close(self) -> None:
        for seen in self._seen.values():
            if seen.count.bit_count() > 1:
                self._note(seen)
            if seen.count > 1:
                warn(f"{seen.count:,} times: {seen.text}")
