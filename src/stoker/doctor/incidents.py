"""The console lines that report trouble, each with what it means and whether training went on after it."""

import re
from dataclasses import dataclass
from functools import lru_cache

from stoker.doctor.signatures import Role, exception_in, signature_of
from stoker.record.history import Line, source_and_line

_MAX_TRACEBACK_LINES = 600
_LOADS_WEIGHTS = re.compile(r"serialization\.py|safetensors|in (?:\w+_)?(?:load|restore)_?(?:checkpoint|state)")
_UNREADABLE = re.compile(r"EOFError|BadZipFile|UnpicklingError|Invalid argument|JSONDecodeError")
_AS_A_WARNING = re.compile(r"\bWARN(?:ING)?\b|\[W\d* |^W\d{4} ")
_WITH_A_MESSAGE = re.compile(r"[\w.]*(?:Error|Exception): ")
_signature_of = lru_cache(maxsize=4096)(signature_of)


@dataclass
class Incident:
    line: Line
    kind: str
    role: Role
    uncaught: bool = False  # its traceback reaches up to the program's top
    frame: Line | None = None  # the traceback's deepest frame outside installed packages


@dataclass
class _Traceback:
    line: int
    ignored: bool
    uncaught: bool = False
    loads_weights: bool = False
    frame: Line | None = None

    def see(self, frame: Line) -> None:
        self.uncaught |= frame.text.rstrip().endswith(("in <module>", "in _run_module_as_main"))
        self.loads_weights |= bool(_LOADS_WEIGHTS.search(frame.text))
        if not re.search(r"(?:site|dist)-packages|/lib/python|<frozen|<string>", frame.text):
            self.frame = frame


def find_incidents(lines: list[Line]) -> list[Incident]:
    incidents = []
    open_tracebacks: dict[tuple[int, int | None], _Traceback] = {}
    ignoring = -9
    for line in lines:
        text, (source, number) = line.text, source_and_line(line.place)
        speaker = (source, line.rank)
        if "Exception ignored" in text or "--- Logging error ---" in text or "Exception in thread" in text:
            ignoring = number
            continue
        if "Traceback (most recent call last)" in text:
            open_tracebacks[speaker] = _Traceback(number, ignored=0 <= number - ignoring <= 2)
            continue
        traceback = open_tracebacks.get(speaker)
        traceback = traceback if traceback and number - traceback.line < _MAX_TRACEBACK_LINES else None
        if traceback and 'File "' in text:
            traceback.see(line)
            continue
        signature, exception = _signature_of(text), exception_in(text)
        ends_traceback = traceback is not None and exception is not None and "raise " not in text
        if ends_traceback:
            del open_tracebacks[speaker]
        within = traceback if ends_traceback else None
        if within and within.ignored:
            continue
        meaning: tuple[str, Role] | None = None
        warning = not within and bool(_AS_A_WARNING.search(text))
        if signature and signature.role != "harmless":
            meaning = None if signature.role == "fault" and warning else (signature.kind, signature.role)
        elif within and within.loads_weights and _UNREADABLE.search(text):
            meaning = "corrupt-checkpoint", "fault"
        elif within or (exception and not signature and not warning and _WITH_A_MESSAGE.match(exception)):
            meaning = "exception", "crash"
        if meaning:
            incidents.append(Incident(line, *meaning, *((within.uncaught, within.frame) if within else (False, None))))
    return incidents
