"""How a job ended, in Slurm's own words: from its log, its queue or its accounts."""

import re
import socket
import time
from collections.abc import Iterable, Mapping

from stoker.common.safetext import printable
from stoker.launch.slurm import commands
from stoker.launch.slurm.commands import ACTIVE, Listed
from stoker.record.events import Outcome
from stoker.record.liveness import process_start_time
from stoker.record.store import RunFolder
from stoker.record.submission import JobFolder, Submission, is_over, jobs_of

START_MARK = "stoker: allocation begins"  # in the log, which all of a job's allocations share
_JUST_NOW_S = 2 * commands.ANSWER_S  # a job that has just begun may have been listed as waiting
_TAIL_BYTES = 256 << 10
_JOB_ENDED = re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED")
_STEP_ENDED = re.compile(r"\*\*\* STEP \S+ ON \S+ (?:CANCELLED|FAILED|TERMINATED)")
_FAULT = re.compile(
    r"(?:slurmstepd|srun)\S*: (?:error: )?.*(?:oom[-_]kill|Out Of Memory|Node failure|Exceeded .*limit)"
)
_TASK_FAILED = re.compile(
    r"srun: error: \S+ tasks? [\d,-]+: (?!Terminated|User defined|Exited with exit code 1(?:30|38|43))"
)
_STOPPED = ("CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "DEADLINE", "BOOT_FAIL")


def log_tail(job: JobFolder) -> list[str]:
    """The last lines of its latest allocation."""
    try:
        with job.log.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - _TAIL_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return []
    lines = text.rpartition(START_MARK)[2].splitlines()[START_MARK in text :]
    return [shown for line in lines if (shown := printable(line).strip())]


def last_words(job: JobFolder) -> str:
    """For a job that ended before it recorded anything."""
    return next((line[:500] for line in reversed(log_tail(job)) if not _TASK_FAILED.search(line)), "")


def slurms_words(lines: Iterable[str]) -> list[str]:
    """Those about an ending, without the ones about tasks that Slurm ended only because another had."""
    own = [
        line[match.start() :][:500]
        for line in lines
        if (match := re.search(r"(?:slurmstepd|srun)\S*: |error: \*\*\*", line))
    ]
    faults = [line for line in own if _FAULT.match(line)][:3]
    if verdicts := [line for line in own if _JOB_ENDED.search(line)]:
        return [*faults, verdicts[0]]
    swept = next((at for at, line in enumerate(own) if _STEP_ENDED.search(line)), len(own))
    failed = [line for line in own[:swept] if _TASK_FAILED.match(line)] or [
        line for line in own if _TASK_FAILED.match(line) and "Killed" not in line
    ]
    return list(dict.fromkeys([*faults, *(failed[:3] or own[swept : swept + 1])]))


def record_words(job: JobFolder, more: Iterable[str] = ()) -> list[str]:
    """Add those that are new, and give all of the latest allocation."""
    stages = list(job.stages().values())
    since = max((at for at, stage in enumerate(stages) if stage.kind in ("queued", "allocated")), default=0)
    known = [stage.text for stage in stages[since:] if stage.kind == "said"]
    waiting = bool(stages) and stages[since].kind == "queued"  # the log is then about the allocation before
    for text in [*(() if waiting else slurms_words(log_tail(job))), *more]:
        if text not in known:
            job.add("said", text)
            known.append(text)
    return known


def listing_of(submission: Submission, listed: Mapping[str, Listed]) -> Listed | None:
    found = listed.get(submission.job_id)
    return found if found and found.script == submission.script else None


def open_jobs(runs: Iterable[RunFolder]) -> dict[JobFolder, Submission]:
    """Those whose record has no ending."""
    newest = (job for run in runs for job in jobs_of(run)[-1:] if (stage := job.last_stage()) and not is_over(stage))
    return {job: submission for job in newest if (submission := job.submission())}


def note_requeue(job: JobFolder, job_id: str) -> None:
    """Slurm has put the job back into the queue. If it ended the keeper too soon, the record does not say so yet."""
    if (stage := job.last_stage()) is None or stage.kind == "queued":
        return
    if not is_over(stage) and not record_words(job):
        job.add("said", f"Job {job_id} was requeued unannounced, probably due to node failure")
    files = (file for attempt in job.run.attempts()[-1:] for file in attempt.path.glob("rank-*"))
    last_sign_of_life = max([stage.time, *(file.stat().st_mtime for file in files)])
    if stage.kind == "allocated":
        job.add("released", "The allocation was taken away", last_sign_of_life)
    job.add("queued", "Slurm requeued it", last_sign_of_life)


def _close(job: JobFolder, job_id: str, state: str | None) -> None:
    if (stage := job.last_stage()) is None or is_over(stage):  # it has just ended by itself
        return
    words = record_words(job, [f"Slurm: job {job_id} ended as {state}"] if state else [])
    stopped = state.startswith(_STOPPED) if state else not words or any(map(_JOB_ENDED.search, words))
    outcome: Outcome = "finished" if state == "COMPLETED" else "interrupted" if stopped else "failed"
    text = f"The job ended as {state}" if state else "The job is gone, and Slurm no longer says why"
    if (
        stage.kind == "queued"
        and not any(one.kind == "allocated" for one in job.stages().values())
        and (said := last_words(job))
    ):
        outcome, text = "interrupted" if state and stopped else "failed", f"Its script failed: {said}"
    job.add(outcome, text)


def settle(jobs: Mapping[JobFolder, Submission], listed: Mapping[str, Listed]) -> None:
    """Record the endings and requeues that the jobs could not. `listed` must be newer than `jobs`."""
    gone = {own.job_id for own in jobs.values() if own.job_id and not listing_of(own, listed)}
    accounted = commands.accounted_states(gone)
    for job, submission in jobs.items():
        found, stage = listing_of(submission, listed), job.last_stage()
        state = found.state if found else accounted.get(submission.job_id)
        if (
            found
            and state == "PENDING"
            and stage
            and (stage.kind == "released" or time.time() - stage.time > _JUST_NOW_S)
        ):
            note_requeue(job, submission.job_id)
        elif submission.job_id and state not in ACTIVE:
            _close(job, submission.job_id, state)
        elif (
            not submission.job_id and stage and stage.host == socket.gethostname() and not process_start_time(stage.pid)
        ):
            _close(job, "", None)
