"""Errors that training outlived, and compiles that keep coming."""

import re
from collections import defaultdict
from collections.abc import Iterator

from stoker.common.units import counted
from stoker.doctor.case import Case
from stoker.doctor.finding import Finding
from stoker.doctor.rules.death import is_final
from stoker.doctor.signatures import signature_of
from stoker.record.history import Line
from stoker.record.keeper import shape

_MIN_REPEATS = 5
_MIN_RECOMPILES = 8
_PYTHON_SAYS = re.compile(
    r"has no attribute|is not defined|object is not (?:subscriptable|callable|iterable)|index out of range"
    r"|division by zero"
)
_FOLLOWS_FROM_ANOTHER = re.compile(r"referenced before assignment|cannot access local variable")
_SAYS_ERROR = re.compile(
    r"\bERROR\b|(?:^|[\]:-] )(?:Error|Exception|Failed) (?:when|while|in|during|to|on|loading|reading)\b"
)
_A_PATH = re.compile(r"(?<!\S)\S*(?:/|\.[a-z]{3,4}\b)\S*")  # an error about each file is one error
_RECOMPILE = re.compile(
    r"Recompiling function|Finished XLA compilation of (?:jit\()?\w*(?:step|update)|triggered tf\.function retracing"
)
_GAVE_UP = re.compile(r"hit config\.(?:accumulated_)?(?:cache_size|recompile)_limit")


def repeated_errors(case: Case) -> Iterator[Finding]:
    """Messages that come again and again over the same stretch are one finding, led by the likeliest root."""
    if not case.history.from_log and any(placed.note.kind == "error" for placed in case.history.notes):
        return  # the run counted its own
    final = [one.line.place for one in case.incidents if is_final(case, one)]
    outlived = {one.line.place for one in case.incidents if one.role in ("fault", "crash")} - set(final)
    groups: dict[str, list[Line]] = defaultdict(list)
    for line in case.history.lines:
        text = line.text
        worded = _PYTHON_SAYS.search(text) or _FOLLOWS_FROM_ANOTHER.search(text) or _SAYS_ERROR.search(text)
        if line.place in outlived or (worded and not signature_of(text) and (not final or line.place < final[0])):
            groups[shape(_A_PATH.sub("", text))[:100]].append(line)

    def occasions(lines: list[Line]) -> float:
        return sum(line.repeats for line in lines) / len({line.rank for line in lines})

    def root_first(lines: list[Line]) -> tuple[bool, bool, float]:
        text = lines[0].text
        return (
            bool(_FOLLOWS_FROM_ANOTHER.search(text)),
            not (_PYTHON_SAYS.search(text) or lines[0].place in outlived),
            -occasions(lines),
        )

    frequent = sorted((lines for lines in groups.values() if occasions(lines) >= _MIN_REPEATS), key=root_first)[:50]
    while frequent:
        root, *others = frequent
        beside = [lines for lines in others if lines[0].place < root[-1].place and root[0].place < lines[-1].place]
        frequent = [lines for lines in others if lines not in beside]
        count = sum(line.repeats for line in root)
        summary = (
            f"An error was caught {counted(count, 'time')}, and the job went on: "
            f"{root[0].text.strip()[:200].rstrip('.')}."
        )
        summary += f" {counted(len(beside), 'other message')} came with it, probably as its result." if beside else ""
        advice = "Whatever raises it is not being done. Fix it, or let it stop the run."
        yield Finding(
            "repeated-error", "warning", summary, advice, [lines[0].place for lines in (root, *beside[:2])], count=count
        )


def recompilation(case: Case) -> Iterator[Finding]:
    lines = case.history.lines
    again, gave_up = ([line for line in lines if pattern.search(line.text)] for pattern in (_RECOMPILE, _GAVE_UP))
    count = sum(line.repeats for line in again if line.rank == again[0].rank)
    if not gave_up and count < _MIN_RECOMPILES:
        return
    summary = (
        f"The step was compiled again {counted(count, 'time')}." if count else "The step was compiled again and again."
    )
    summary += " Then the compiler reached its limit, and the function runs uncompiled." if gave_up else ""
    advice = (
        "Keep shapes and Python values fixed: pad batches, and pass changing numbers as tensors. "
        'TORCH_LOGS="recompiles" or JAX_EXPLAIN_CACHE_MISSES=1 says what changed.'
    )
    places = [line.place for line in (*gave_up[:1], *again[:2])]
    yield Finding(
        "recompilation", "warning" if case.finished else "error", summary, advice, places, count=max(count, 1)
    )
