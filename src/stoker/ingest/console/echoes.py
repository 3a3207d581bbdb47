"""A job script that a job printed into its log, as `cat $0` does. Where it ends can only be told by its looks."""

import re

from stoker.record.history import Ints, line_of, place, source_and_line
from stoker.record.scripts import DIRECTIVE, SHEBANG, Script

_MAX_LINES, _MAX_ECHOES = 1000, 20
_COMMAND = re.compile(
    r"\s*(?:[#})(;|&]|\[\[? |[A-Za-z_]\w*(?:\[\w+\])?\+?=|[\"'$~./][^\s:]*(?:\s|$)"
    r"|[a-z_][\w./+-]*(?:\(\)|[\s;)]|$)|[\w*|\"-]+\))"
)
_OUTPUT = re.compile(  # which begins like a command
    r"SLURMD?_\w+=[^$\"']*$|(?:step|iter(?:ation)?|epoch|loss|rank|using|loading|running|starting|total)\b[^$]*$"
    r"|[\w ./-]+:(?: [^$]*)?$"
)
_TOKEN = re.compile(r"\\.|['\"]|(?<!\S)#|<<-?\s*['\"]?(\w+)['\"]?|[()]")


class _Reader:
    """Knows when the next line must go on with this one."""

    def __init__(self) -> None:
        self._quote, self._until, self._depth, self._continued = "", "", 0, False

    @property
    def open(self) -> bool:
        return bool(self._quote or self._until or self._depth or self._continued)

    def see(self, line: str) -> None:
        if self._until:
            self._until = "" if line.strip() == self._until else self._until
            return
        for token in _TOKEN.finditer(line):
            if token[0] in "'\"":
                self._quote = "" if self._quote == token[0] else self._quote or token[0]
            elif not self._quote:
                if token[0] == "#":
                    break
                self._until = token[1] or self._until
                self._depth = max(0, self._depth + (token[0] == "(") - (token[0] == ")"))
        self._continued = line.rstrip().endswith(("\\", "|", "&&"))


def _is_shell(line: str) -> bool:
    prints = line.lstrip().startswith(("echo ", "printf "))
    return not line.strip() or prints or (bool(_COMMAND.match(line)) and not _OUTPUT.match(line))


class Echoes:
    def __init__(self) -> None:
        self.found: dict[str, Script] = {}
        self._lines: list[str] = []
        self._place, self._reader = 0, _Reader()

    def close(self) -> None:
        text = "\n".join(self._lines).rstrip() + "\n"
        if (
            DIRECTIVE.search(text)
            and len(self.found) < _MAX_ECHOES
            and all(s.text != text for s in self.found.values())
        ):
            name = f"the script from line {source_and_line(self._place)[1]}"
            self.found[name] = Script(text, self._place, place(0, 1), echoed=True)
        self._lines, self._reader = [], _Reader()

    def feed(self, text: str, lines: list[str], places: Ints) -> None:
        if not self._lines and "#SBATCH" not in text and "#!" not in text:
            return
        for line, where, number in zip(lines, places.tolist(), line_of(places).tolist(), strict=True):
            if self._lines:
                in_step = number == source_and_line(self._place)[1] + len(self._lines)
                belongs = self._reader.open or (_is_shell(line) and not SHEBANG.match(line))
                if not (in_step and belongs and len(self._lines) < _MAX_LINES):
                    self.close()
            if self._lines or (line.startswith("#") and (SHEBANG.match(line) or DIRECTIVE.match(line))):
                self._place = self._place if self._lines else where
                self._lines.append(line)
                self._reader.see(line)


def is_only_a_script(text: str) -> bool:
    """Whether a file is a job script, and not a log that begins with one."""
    reader = _Reader()
    for line in text.splitlines():
        if not (reader.open or _is_shell(line)):
            return False
        reader.see(line)
    return bool(DIRECTIVE.search(text) or SHEBANG.match(text))
