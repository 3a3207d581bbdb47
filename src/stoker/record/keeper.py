"""Hold the console lines that matter in bounded memory."""

from collections import deque
from collections.abc import Callable

from stoker.record.history import Line

MAX_ALIKE = 1000
MAX_LINES = 60_000
MAX_CHARS = 700

Notable = Callable[[str], bool]
_DIGITS = dict.fromkeys(range(ord("0"), ord("9") + 1))


def shape(text: str) -> str:
    """What lines that differ only in their numbers have in common."""
    return text[:MAX_CHARS].translate(_DIGITS)


class LineKeeper:
    """Of many lines of one shape it keeps the first and the last. Of too many in all, the start and the end."""

    def __init__(self) -> None:
        self.dropped = 0
        self._head: list[Line] = []
        self._tail: deque[Line] = deque(maxlen=MAX_LINES // 2)
        self._seen: dict[int, int] = {}
        self._last_of_many: dict[int, Line] = {}

    def add(self, line: Line) -> None:
        if len(line.text) > MAX_CHARS:  # a launcher gives the exit status after the whole command line
            line = line._replace(text=f"{line.text[: MAX_CHARS - 203]} … {line.text[-200:]}")
        key = hash(shape(line.text))
        seen = self._seen.get(key, 0) + 1
        if seen > 1 or len(self._seen) < MAX_LINES:
            self._seen[key] = seen
        if seen > MAX_ALIKE:
            self._last_of_many[key] = line._replace(repeats=seen - MAX_ALIKE)
        elif len(self._head) < MAX_LINES // 2:
            self._head.append(line)
        else:
            self.dropped += len(self._tail) == self._tail.maxlen
            self._tail.append(line)

    def lines(self) -> list[Line]:
        return sorted([*self._head, *self._tail, *self._last_of_many.values()], key=lambda line: line.place)

    def losses(self) -> list[str]:
        return [f"{self.dropped:,} messages in the middle, past the limit of {MAX_LINES:,}"] if self.dropped else []
