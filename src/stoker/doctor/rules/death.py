"""Why an attempt died: the first fault that training did not outlive, and not its echoes or the teardown."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from stoker.common.units import counted, duration
from stoker.doctor.case import Case
from stoker.doctor.finding import Finding
from stoker.doctor.incidents import Incident
from stoker.doctor.rules import lost_rank
from stoker.doctor.signatures import exception_in
from stoker.doctor.wording import ADVICE, HAPPENED
from stoker.record.history import source_and_line

_BUFFERED_LINES = 200  # Python holds 8 KiB of stdout back, and writes it after the traceback
_MIN_SILENCE_S = 900
_ECHOES = {
    "collective-timeout": "collective timeouts",
    "dataloader-crash": "data loader errors",
    "exception": "connection errors",
}
_TRACER_SHAPE = re.compile(r"Traced<(?:ShapedArray\()?~?(\w+\[[\d,]*\])")


def is_final(case: Case, incident: Incident) -> bool:
    """Whether training ended with it."""
    readings, lines = case.went_on_after(incident.line)
    if incident.line.attempt == case.last_attempt and case.finished:
        return not readings and (incident.uncaught or incident.role == "exit")
    if incident.role == "verdict" or "***" in incident.line.text:  # a job may go on through its grace period
        return lines < 10 * _BUFFERED_LINES
    return not readings or (incident.uncaught and lines < _BUFFERED_LINES and readings < len(case.progress or ()))


def _root(final: list[Incident]) -> tuple[Incident, bool]:
    """The incident that explains the others, and whether that is only probable."""

    def first(incidents: list[Incident], *roles: str, kind: str | None = None) -> Incident | None:
        return next((one for one in incidents if one.role in roles and kind in (None, one.kind)), None)

    stop = first(final, "stop", "verdict")
    before = final[: final.index(stop)] if stop else final
    killed = first(before, "exit", kind="host-oom")
    fault, crash = first(before, "fault"), first([one for one in before if one.uncaught] or before, "crash")
    oom = first(final, "verdict", kind="host-oom")
    if oom and not (fault and fault.kind == "device-oom"):
        return oom, False
    if (
        fault
        and crash
        and crash.uncaught
        and before.index(crash) < before.index(fault)
        and crash.line.rank != fault.line.rank
    ):
        return crash, False
    if fault:
        return fault, fault.kind == "disk-full" and not re.search("(?i)space|quota", fault.line.text)
    verdict = first(final, "verdict")
    # An error without a whole traceback may have been caught, so the scheduler's word counts for more.
    if (
        crash
        and (crash.uncaught or not stop or first(before, "exit", "echo"))
        and not (killed and before.index(killed) < before.index(crash))
    ):
        return crash, False
    timeout = first(before, "echo", kind="collective-timeout")
    if verdict and not (timeout and verdict.kind == "time-limit"):
        return verdict, False
    if killed and not (timeout and before.index(timeout) < before.index(killed)):
        return killed, True
    if timeout:
        return timeout, False
    rest = first(before, "echo") or first(before, "exit") or stop or final[0]
    return rest, rest.role in ("echo", "exit")


def _rank(root: Incident) -> int | None:
    if root.role in ("fault", "crash"):
        return root.line.rank
    named = re.search(r"local_rank: (\d+) \(pid|^srun: error: \S+ task (\d+): ", root.line.text)
    return int(named[1] or named[2]) if named and root.kind != "cancelled" and root.line.rank is None else None


def _detail(case: Case, root: Incident, alike: list[Incident]) -> str:
    if root.kind == "exception" and root.role != "crash":
        return " The log shows only the aftermath: the first fault is in another rank's output, or was never printed."
    if root.role == "crash" and not exception_in(root.line.text):
        return f" Its last word: {root.line.text.strip()[:200].rstrip('.')}."
    if root.kind == "host-oom" and root.role == "exit":
        return " A process was killed with SIGKILL and no message, as the kernel does when memory runs out."
    if root.kind == "tracer-leak":
        shapes = Counter(match[1] for line in case.history.lines if (match := _TRACER_SHAPE.search(line.text)))
        listed = ", ".join(f"{count} of {shape}" for shape, count in shapes.most_common(4))
        return f" There are {sum(shapes.values())}: {listed}." if shapes else ""
    ranks = {one.line.rank for one in alike} - {None}
    return f" {len(ranks)} ranks report it." if len(ranks) > 1 else ""


def _finding(case: Case, final: list[Incident]) -> Finding:
    root, probably = _root(final)
    alike = [one for one in final if (one.kind, one.role) == (root.kind, root.role)]
    if root.role == "crash":
        name = (exception_in(root.line.text) or "").partition(":")[0]
        alike = [one for one in alike if name in one.line.text]
    rank = _rank(root)
    if (root.kind, root.role) == ("exception", "echo") and (silent := lost_rank.silent(case, final)):
        return silent
    happened = (
        f"raised {error[:200].rstrip('.')}"
        if root.role == "crash" and (error := exception_in(root.line.text))
        else HAPPENED[root.kind]
    )
    who = "The job" if rank is None else f"Rank {rank}"
    where = case.position_before(root.line)
    comma = "," if root.role == "crash" and where else ""
    summary = f"{who} {'probably ' * probably}{happened}{comma}{where}.{_detail(case, root, alike)}"
    figures = {}
    echo = next((one for one in final[final.index(root) :] if one.role == "echo" and one.kind != root.kind), None)
    if echo:
        waited = (echo.line.time or 0) - (root.line.time or echo.line.time or 0)
        later = f"{duration(waited)} later" if 60 < waited < 1e6 else "that follow"
        summary += f" The {_ECHOES[echo.kind]} {later} are its echo."
        figures = {"lost_s": waited} if 60 < waited < 1e6 else {}
    blamed = next(
        (m[1] for one in final if (m := re.search(r"failed \(exitcode.{0,9} local_rank: (\d+)", one.line.text))), None
    )
    if rank is not None and blamed and len(alike) == 1 and rank < 8 and int(blamed) != rank:
        summary += f" The launcher blames rank {blamed}, which only exited first."
    different = {re.sub(r"\d+", "", one.line.text)[-60:]: one for one in reversed(alike)}
    others = sorted(one.line.place for one in different.values() if one is not root)[:2]
    places = [
        root.line.place,
        *([root.frame.place] if root.frame else []),
        *others,
        *([echo.line.place] if echo else []),
    ]
    return Finding(
        root.kind, "error", summary, ADVICE[root.kind], places, rank, sum(one.line.repeats for one in alike), figures
    )


def _hang(case: Case, ending: Finding, final: list[Incident]) -> Finding | None:
    """A long silence before something outside ended the job."""
    clock, stopped = case.clock, next((one.line for one in final if one.role in ("stop", "verdict")), None)
    if (
        ending.kind not in ("time-limit", "cancelled")
        or clock is None
        or len(clock) < 5
        or not stopped
        or stopped.time is None
    ):
        return None
    last_word = max([clock.values[-1], *(line.time or 0 for line in case.history.lines if line.place < stopped.place)])
    silence, waits = stopped.time - last_word, np.diff(clock.values)
    other_zone = silence % 1800 < min(600, 120 + np.median(waits))  # Slurm and the job may keep different time zones
    if not max(_MIN_SILENCE_S, 10 * np.median(waits), 2 * waits.max()) < silence < 1e6 or other_zone:
        return None
    summary = (
        f"The job probably hung after {case.position(clock, -1)}: it was silent for {duration(silence)}, and then "
        f"{HAPPENED[ending.kind]}."
    )
    return Finding(
        "hang", "error", summary, ADVICE["hang"], [int(clock.places[-1]), stopped.place], figures={"lost_s": silence}
    )


def _recent(final: list[Incident]) -> list[Incident]:
    """Where no readings show that training went on, an error that was caught far above the ending killed nothing."""
    last = source_and_line(final[-1].line.place)

    def far(one: Incident) -> bool:
        source, line = source_and_line(one.line.place)
        return source == last[0] and last[1] - line > 5 * _BUFFERED_LINES

    return [one for one in final if one.role != "crash" or one.uncaught or not far(one)]


def deaths(case: Case) -> Iterator[Finding]:
    """The last attempt's first. Earlier attempts that died alike make one warning."""
    earlier: dict[str, list[Finding]] = {}
    for attempt, finding in (witnessed := lost_rank.witnessed(case)).items():
        if attempt == case.last_attempt:
            yield finding
        else:
            earlier.setdefault(finding.kind, []).append(finding)
    planned = {one.attempt for one in case.history.requeues if one.cause in ("time-limit", "preempted")}
    for attempt, incidents in groupby(case.incidents, lambda incident: incident.line.attempt):
        if attempt in {*witnessed, *planned} or not (
            final := [incident for incident in incidents if is_final(case, incident)]
        ):
            continue
        finding = _finding(case, final := _recent(final))
        if attempt != case.last_attempt:
            earlier.setdefault(finding.kind, []).append(finding)
        elif (
            case.history.from_log or case.history.attempts[-1].outcome != "running" or case.history.attempts[-1].hung_s
        ):
            yield from filter(None, (_hang(case, finding, final), finding))
    for found in earlier.values():
        first = found[0]
        first.summary = f"{counted(len(found), 'earlier attempt')} ended so. {first.summary}"
        first.severity, first.count = "warning", len(found)
        yield first
