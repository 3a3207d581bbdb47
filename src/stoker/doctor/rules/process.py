"""What the record says about the process itself: how it ended, or that it is stuck."""

import signal
from collections.abc import Iterator

from stoker.common.units import duration
from stoker.doctor.case import Case
from stoker.doctor.finding import Finding
from stoker.doctor.signatures import signature_of
from stoker.doctor.wording import ADVICE


def _last_reading(case: Case) -> tuple[str, list[int]]:
    if (progress := case.progress) is None:
        return "", []
    return f" after {case.position(progress, -1)}", [int(progress.places[-1])]


def stuck(case: Case) -> Iterator[Finding]:
    if case.history.attempts and (idle := case.history.attempts[-1].hung_s):
        where, places = _last_reading(case)
        summary = f"The job is alive, but has logged and printed nothing for {duration(idle)}{where}."
        advice = "`py-spy dump --pid PID` on each rank shows where it waits."
        yield Finding("hang", "error", summary, advice, places, figures={"lost_s": idle})


def wordless_ending(case: Case) -> Iterator[Finding]:
    """For a recorded process whose console does not explain its ending."""
    last = case.history.attempts[-1] if case.history.attempts and not case.history.from_log else None
    if last is None or last.outcome not in ("failed", "interrupted") or not (last.status or ": " in last.reason):
        return
    where, places = _last_reading(case)
    if last.status in (-signal.SIGKILL, 128 + signal.SIGKILL) and last.outcome == "failed":
        summary = f"The job was killed with SIGKILL{where}, probably by the kernel for want of memory."
        yield Finding("host-oom", "error", summary, ADVICE["host-oom"], places)
        return
    known = signature_of(last.reason)
    kind = (
        "cancelled" if last.outcome == "interrupted" else known.kind if known and known.role == "fault" else "exception"
    )
    where_to_look = (
        "`stoker logs` shows its last lines." if last.lives else "Its output is in the run's job-N/slurm.out."
    )
    advice = where_to_look if kind == "exception" else ADVICE[kind]
    yield Finding(kind, "error", f"The job ended{where}: {last.reason[:300].rstrip('.')}.", advice, places)
