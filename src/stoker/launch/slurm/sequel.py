"""What should follow an allocation's ending: another, or nothing."""

import signal
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from stoker.doctor.report import Report, diagnose
from stoker.doctor.signatures import is_notable
from stoker.launch.slurm.endings import last_words
from stoker.record.events import Outcome
from stoker.record.liveness import rank_state
from stoker.record.loading import load_run
from stoker.record.submission import JobFolder, Submission

PLANNED = ("time-limit", "preempted")
_BLIND_REQUEUES = 30  # of a command that prints no steps, so that its progress cannot be seen
_STOPS = {signal.SIGTERM, signal.SIGINT}
_PASSING_FAULTS = ("node-failure", "hardware-fault", "collective-timeout", "hang", "port-in-use")


class Ending(NamedTuple):
    status: int
    words: Sequence[str]  # Slurm's
    signals: Collection[int]  # that the keeper has had
    preempted: bool
    began: bool  # an attempt


class Sequel(NamedTuple):
    outcome: Outcome  # if it is not requeued
    text: str
    requeue_for: str = ""
    faulty_host: str | None = None
    said: str = ""  # a line for the doctor, where Slurm has given none


def _fruitless(job: JobFolder, report: Report, began: bool) -> int:
    """How many allocations in a row, this one too, took the run no further. One that starts afresh does not."""
    progress, count = report.case.progress, int(not began)
    firsts = {
        attempt.number: np.fmin.reduce(progress.steps[progress.attempts == attempt.number], initial=np.nan)
        if progress is not None
        else np.nan
        for attempt in report.history.attempts
    }
    allocations = [stage.attempts + 1 for stage in job.stages().values() if stage.kind == "allocated"]
    for earlier, number in reversed(
        list(zip([0, *allocations], allocations, strict=False))[: len(allocations) - count]
    ):
        first, before = firsts.get(number, np.nan), firsts.get(earlier, np.nan)
        if number != earlier and np.isfinite(first) and not first <= before:
            break
        count += 1
    return count


def _planned(ending: Ending, report: Report) -> str:
    """Why Slurm takes the allocation back, if that is what happened."""
    said, reason = " ".join(ending.words), report.history.attempts[-1].reason if ending.began else ""
    if ending.preempted or "DUE TO PREEMPTION" in said or "DUE TO JOB REQUEUE" in said:
        return "preempted"
    if "*** JOB" in said:
        return "time-limit" if "DUE TO TIME LIMIT" in said else ""
    warned = signal.SIGUSR1 in ending.signals and report.outcome != "failed"
    return "time-limit" if warned or "SIGUSR1" in reason or ending.status == 128 + signal.SIGUSR1 else ""


def _passing_fault(report: Report) -> str:
    """A process that vanished may have had bad luck. One that said why, or that ran out of memory, has not."""
    if (cause := report.cause) is None:
        return ""
    unexplained = cause.kind == "host-oom" and "probably" in cause.summary
    return cause.kind if cause.kind in _PASSING_FAULTS or unexplained or "fell silent" in cause.summary else ""


def _node_of(job: JobFolder, rank: int | None) -> str | None:
    attempt = job.run.attempts()[-1]
    start = rank_state(attempt, rank or 0).start if (rank or 0) in attempt.ranks() else None
    return start.host.partition(".")[0] if start and (rank is not None or len(attempt.ranks()) == 1) else None


def sequel_of(job: JobFolder, submission: Submission, ending: Ending) -> Sequel:
    report = diagnose(load_run(job.run, is_notable))
    ran_to_its_end = (
        report.outcome == "finished" if submission.trains else not (ending.status or ending.signals or ending.words)
    )
    cut_short = (
        ending.preempted or bool(_STOPS & set(ending.signals)) or any("*** JOB" in word for word in ending.words)
    )
    if ran_to_its_end or (not ending.status and not submission.requeue and not cut_short):
        return Sequel("finished", "Finished")
    stuck = _fruitless(job, report, ending.began)
    allowed = submission.retries if submission.trains or report.case.progress else _BLIND_REQUEUES
    if planned := _planned(ending, report):
        what = "for its time limit" if planned == "time-limit" else "after Slurm took its nodes"
        if "DUE TO JOB REQUEUE" in " ".join(ending.words) or (submission.requeue and stuck <= allowed):
            return Sequel("interrupted", f"Requeued {what}", planned)
        said = "" if cut_short else "stoker: the job stopped due to time limit, on Slurm's warning"
        why = (
            f"{stuck} allocations in a row showed no progress (see the profile's `retries`)"
            if submission.requeue
            else "it was not submitted so"
        )
        return Sequel("interrupted", f"Not requeued {what}: {why}", said=said)
    if not ending.began and not any("*** JOB" in word for word in ending.words):
        return Sequel("failed", f"It could not start: {last_words(job) or f'exit status {ending.status}'}")
    fault = _passing_fault(report)
    faults = sum(stage.cause not in ("", *PLANNED) for stage in job.stages().values())
    if fault and faults < submission.retries:
        host = _node_of(job, report.cause.rank) if fault == "hardware-fault" and report.cause else None
        return Sequel("failed", f"Requeued after {fault}: retry {faults + 1} of {submission.retries}", fault, host)
    cause = report.cause.kind if report.cause else "a signal" if cut_short else f"exit status {ending.status}"
    stopped = cause == "cancelled" or cut_short
    why = "" if stopped else ", and no retry is left" if fault else ", which would only repeat"
    return Sequel("interrupted" if stopped else "failed", f"Stopped after {cause}{why}")
