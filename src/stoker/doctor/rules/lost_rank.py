"""A rank that died or hung, in a recorded job. The others' errors are only its echo."""

from stoker.doctor.case import Case
from stoker.doctor.finding import Finding
from stoker.doctor.incidents import Incident
from stoker.doctor.wording import ADVICE
from stoker.record.history import PlacedNote

_STACKS = "`stoker logs` shows where each of its threads stood."


def _from_note(placed: PlacedNote) -> Finding | None:
    text, kind = placed.note.text, "exception"
    advice = "`stoker logs` shows its last lines."
    if text.startswith(f"Rank {placed.rank} failed: "):
        return None  # its traceback says more
    if placed.note.kind == "hang" or " hung" in text:
        kind, advice = "hang", _STACKS if " hung for " in text else "Find out what suspended the process."
    elif "SIGKILL" in text:
        kind, advice = (
            "host-oom",
            f"Unless somebody killed it, the kernel did, for want of memory. {ADVICE['host-oom']}",
        )
    elif any(name in text for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")):
        kind, advice = "cancelled", ADVICE["cancelled"]
    return Finding(kind, "error", text, advice, [placed.place], placed.rank)


def witnessed(case: Case) -> dict[int, Finding]:
    """By attempt, what its launcher saw, or else the first watchdog that spoke."""
    words = [placed for placed in case.history.notes if placed.note.kind in ("process-lost", "hang")]
    words.sort(key=lambda placed: (placed.note.kind == "process-lost", -(placed.note.time or 0)))
    found = {placed.attempt: _from_note(placed) for placed in words}
    return {attempt: finding for attempt, finding in sorted(found.items()) if finding}


def silent(case: Case, final: list[Incident]) -> Finding | None:
    """The rank that left neither an error nor an ending, where all that the others report is a lost connection."""
    echo = final[0].line
    attempt = next((one for one in case.history.attempts if one.number == echo.attempt), None)
    if case.history.from_log or attempt is None or any(one.role != "echo" for one in final):
        return None
    spoke = {one.line.rank for one in final}
    ends = {
        rank: life.end or 0 for rank, life in attempt.lives.items() if life.outcome == "unknown" and rank not in spoke
    }
    if not ends or not spoke <= attempt.lives.keys():
        return None
    rank = min(ends, key=ends.__getitem__)
    summary = (
        f"Rank {rank} fell silent{case.position_before(echo)}, and the others lost their connection to it. "
        "It was killed or frozen, or its host failed."
    )
    advice = "Look in that host's kernel log (`dmesg`) for a kill for want of memory. --restarts N resumes by itself."
    return Finding("exception", "error", summary, advice, [echo.place], rank)
